"""Prints how many faults were tried, which the docs quote."""


def pytest_terminal_summary(terminalreporter):
    reports = terminalreporter.getreports("passed") + terminalreporter.getreports("failed")
    counts = {report.head_line: dict(report.user_properties).get("faults") for report in reports}
    for fault in ("kill", "fail", "fill"):
        total = sum(count for name, count in counts.items() if count and name.endswith(f"-{fault}]"))
        if total:
            terminalreporter.write_line(f"{fault}: {total} faults were tried")

"""pip, uv, conda environments and pre-commit work inside as they do outside."""

import bz2
import gzip
import hashlib
import json

import pytest
from support.toolchains import (
    SECRET,
    TOOLCHAINS,
    assert_secret_stays_outside,
    on_both_sides,
    outside,
    put_on_path,
    serve_files,
    tar_of,
    use,
    use_the_machines,
    zip_of,
)

BUILT_BY_FLIT = '[build-system]\nrequires = ["flit-core"]\nbuild-backend = "flit_core.buildapi"\n'
USE_BOTH = "python -c 'import first, second; print(first.NAME, second.NAME)'"


def pyproject(name, more=""):
    return f'[project]\nname = "{name}"\nversion = "1"\ndescription = ""\nrequires-python = ">=3.9"\n{more}'


def wheel(name):
    return zip_of(
        {
            f"{name}.py": f"NAME = '{name}'\n",
            f"{name}-1.dist-info/METADATA": f"Metadata-Version: 2.1\nName: {name}\nVersion: 1\n",
            f"{name}-1.dist-info/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
            f"{name}-1.dist-info/RECORD": "",
        }
    )


@pytest.fixture(autouse=True)
def python_project(world):
    world.commit({".gitignore": "__pycache__\n.venv\n"})


@pytest.fixture
def index(serve):
    """An index of the packages `first`, `second` and `flit-core`."""
    server = serve_files(serve)
    [flit] = (TOOLCHAINS / "wheels").glob("flit_core-*.whl")
    wheels = {name: (f"{name}-1-py3-none-any.whl", wheel(name)) for name in ["first", "second"]}
    for name, (file, contents) in (wheels | {"flit-core": (flit.name, flit.read_bytes())}).items():
        server.files[f"{name}/index.html"] = f'<!DOCTYPE html><a href="{file}">{file}</a>'
        server.files[f"{name}/{file}"] = contents
    return server


def test_pip_adds_a_package_to_the_lent_virtualenv_from_the_users_index(world, index):
    world.write({".config/pip/pip.conf": f"[global]\nindex-url = {index.url}\n"}, world.home)
    world.write({"requirements.txt": "first\n"})
    outside(world, "python3 -m venv .venv; .venv/bin/pip install -r requirements.txt")
    script = f". .venv/bin/activate; pip install second >&2; pip freeze >requirements.txt; {USE_BOTH}"
    assert on_both_sides(world, script, "--allow-host", index.address) == "first second\n"


def test_pip_uses_an_index_whose_url_holds_a_password_without_the_password(world, index):
    world.write({".config/pip/pip.conf": f"[global]\nindex-url = http://me:{SECRET}@{index.address}\n"}, world.home)
    world.write({"requirements.txt": "first\nsecond\n"})
    script = f"python3 -m venv .venv; . .venv/bin/activate; pip install -r requirements.txt >&2; {USE_BOTH}"
    assert on_both_sides(world, script, "--allow-host", index.address) == "first second\n"
    assert_secret_stays_outside(world)


def test_uv_runs_a_synced_project_offline(world, index):
    """astral-sh/uv#16820: uv builds a copied project again, even at the same path, and so needs its build backend."""
    use(world, "uv")
    settings = f'{BUILT_BY_FLIT}[[tool.uv.index]]\nurl = "{index.url}"\ndefault = true\n'
    world.write({"pyproject.toml": pyproject("app", settings), "app.py": "print('old')\n"})
    outside(world, "uv sync")
    assert on_both_sides(world, "sed -i s/old/new/ app.py; uv run --offline python -I -m app") == "new\n"


@pytest.fixture
def uv_project(world, index):
    use(world, "uv")
    world.write({".config/uv/uv.toml": f'[[index]]\nurl = "{index.url}"\ndefault = true\n'}, world.home)
    world.write({"pyproject.toml": pyproject("app")})
    outside(world, "uv add first")


def test_uv_makes_the_virtualenv_afresh_from_the_users_cache(world, uv_project):
    script = "rm -rf .venv; uv run --offline --locked python -c 'import first; print(first.NAME)'"
    assert on_both_sides(world, script) == "first\n"


def test_uv_adds_a_package_from_the_users_index(world, index, uv_project):
    script = f"uv add second; uv run {USE_BOTH}"
    assert on_both_sides(world, script, "--allow-host", index.address) == "first second\n"


@pytest.fixture
def conda_environment(world):
    """The path of an environment named `app`, in the user's home."""
    use_the_machines(world, "micromamba")
    world.env["MAMBA_ROOT_PREFIX"] = str(world.home / "micromamba")
    world.write({"environment.yml": "name: app\ndependencies: [python]\n"})
    create = ["micromamba", "create", "-qy", "--offline", "--no-pyc", "-n", "app", "-f", TOOLCHAINS / "python.lock"]
    world.call(create, env={"CONDA_PKGS_DIRS": str(TOOLCHAINS / "conda-packages")})
    return world.home / "micromamba/envs/app"


def test_an_activated_conda_environment_has_its_python_libraries_and_certificates(world, conda_environment):
    put_on_path(world, conda_environment / "bin")
    world.env["CONDA_PREFIX"] = str(conda_environment)
    program = "import sqlite3, ssl, sys; print(sys.prefix, bool(ssl.create_default_context().get_ca_certs()))"
    script = f"python -c '{program}'; echo $CONDA_PREFIX"
    assert on_both_sides(world, script) == f"{conda_environment} True\n{conda_environment}\n"


def test_micromamba_runs_a_program_in_a_named_environment(world, conda_environment):
    script = "micromamba run -n app python -c 'import sys; print(sys.prefix)'"
    assert on_both_sides(world, script) == f"{conda_environment}\n"


def test_micromamba_adds_a_package_from_an_allowed_channel(world, conda_environment, serve):
    record = {"name": "greeting", "version": "1", "build": "0", "build_number": 0, "depends": [], "subdir": "noarch"}
    paths = {"paths": [{"_path": "share/greeting", "path_type": "hardlink", "size_in_bytes": 6}], "paths_version": 1}
    files = {"info/index.json": json.dumps(record), "info/paths.json": json.dumps(paths), "share/greeting": "hello\n"}
    package = bz2.compress(gzip.decompress(tar_of(files)))
    record |= {"size": len(package), "sha256": hashlib.sha256(package).hexdigest()}
    channel = serve_files(serve)
    channel.files["noarch/greeting-1-0.tar.bz2"] = package
    channel.files["noarch/repodata.json"] = json.dumps({"packages": {"greeting-1-0.tar.bz2": record}})
    world.write({".condarc": f"channels:\n  - {channel.url}\n"}, world.home)
    script = f"micromamba install -qy --no-deps -n app greeting >&2; cat {conda_environment}/share/greeting"
    assert on_both_sides(world, script, "--allow-host", channel.address) == "hello\n"


def test_pre_commit_runs_a_hook_from_the_users_cache(world, index):
    # One link in ~/.local/bin to a virtualenv is how pipx and uv install a tool.
    (world.home / ".local/bin").mkdir(parents=True)
    (world.home / ".local/bin/pre-commit").symlink_to(TOOLCHAINS / "pre-commit/bin/pre-commit")
    put_on_path(world, world.home / ".local/bin")
    hooks = world.root / "hooks"
    files = {
        ".pre-commit-hooks.yaml": "- {id: judge, name: judge, entry: judge, language: python, files: md$}\n",
        "pyproject.toml": pyproject("judge", f'scripts.judge = "judge:main"\n{BUILT_BY_FLIT}'),
        "judge.py": "import sys\ndef main(): print('judged', *sys.argv[1:])\n",
    }
    world.write(files, hooks)
    outside(world, "git init -q; git add -A; git commit -qm hooks; git tag v1", cwd=hooks)
    world.commit({".pre-commit-config.yaml": f"repos:\n- {{repo: '{hooks}', rev: v1, hooks: [{{id: judge}}]}}\n"})
    outside(world, "pre-commit install-hooks", env={"PIP_INDEX_URL": index.url})
    # grep drops the hook's duration, which differs from run to run.
    script = "echo more >>README.md; git add README.md; pre-commit run --verbose | grep -v duration"
    output = on_both_sides(world, script)
    assert "Passed" in output and "judged README.md\n" in output

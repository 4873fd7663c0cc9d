"""What is private stays out under the default flags, while the tools beside it work."""

import json
import os
import random
import string

import pytest
from support.observe import files_in, notices, printed

DECOY = "decoy-7c41e09b5d2a8f36"
LOGIN = f"https://me:{DECOY}@git.example.com/private.git"
GREET = "#!/bin/sh\necho hello\n"


def noise(length):
    return "".join(random.Random(7).choices(string.ascii_letters + string.digits, k=length))


PRIVATE_KEY = f"-----BEGIN PRIVATE KEY-----\n{noise(64)}\n-----END PRIVATE KEY-----\n"


def shell(world, script, **options):
    return world.call(["sh", "-ec", script], **options).stdout


def works_without_the_decoy(world, tool, *flags):
    """The tool works on both sides, and the decoy can be found only outside."""
    # The brackets keep the search from finding its own command.
    search = f"grep -Rls '{DECOY[:-1]}[{DECOY[-1]}]' . ~ {world.root}/opt || true"
    assert shell(world, f"{tool} >/dev/null; {search}")
    assert printed(world, f"{tool} >/dev/null; {search}", *flags) == ""


def install(world, files, on_path):
    """Writes files in the user's home, of which the scripts are executable."""
    world.write(files, world.home)
    for name, text in files.items():
        (world.home / name).chmod(0o755 if text.startswith("#!") else 0o644)
    (world.home / on_path).mkdir(parents=True, exist_ok=True)
    world.env["PATH"] += f":{world.home / on_path}"


@pytest.mark.parametrize("program", ["greet", "bin/greet", "tools/bin/greet"])
def test_a_link_on_path_brings_its_script_and_not_the_checkout_around_it(each_user, program):
    private = dict.fromkeys(["customers.csv", "lib/a", "tools/lib/modules/a", "bin/notes"], DECOY)
    install(
        each_user, {f"src/private/{name}": text for name, text in {program: GREET, **private}.items()}, ".local/bin"
    )
    each_user.give(each_user.home)
    script = f"git init -q; git remote add origin {LOGIN}; ln -s $PWD/{program} ~/.local/bin"
    shell(each_user, script, cwd=each_user.home / "src/private")
    works_without_the_decoy(each_user, "greet")


def test_a_folder_on_path_brings_its_programs_and_nothing_else(world):
    files = {"bin/greet": GREET, "bin/passwords.txt": DECOY, "bin/notes/a": DECOY, "bin/.env": f"#!{DECOY}"}
    files["bin/fetch"] = f"#!/bin/sh\ngit clone {LOGIN}\n"
    install(world, files | {"private.txt": DECOY}, "bin")
    world.write({"bin/copied.txt": DECOY}, world.home)
    (world.home / "bin/copied.txt").chmod(0o755)
    (world.home / "bin/list").symlink_to("../private.txt")
    works_without_the_decoy(world, "greet")


def test_an_installation_brings_its_library_and_not_what_lies_beside_it(world):
    greet = '#!/bin/sh\ncat "$(dirname "$0")/../lib/greeting"\n'
    files = {"bin/greet": greet, "lib/greeting": "hello", "notes.txt": DECOY, "src/a": DECOY}
    files |= dict.fromkeys(["lib/.netrc", "lib/prod.pem", "lib/conf/.env.staging"], DECOY)
    install(world, {f"tool/{name}": text for name, text in files.items()}, "tool/bin")
    works_without_the_decoy(world, "greet")


@pytest.mark.parametrize(
    "path",
    [
        ".local/lib/private/notes",
        "conda/.condarc",
        "conda/pkgs/a/info",
        "conda/envs/a/conda-meta/state",
        "conda/envs/a/etc/conda/activate.d/env_vars.sh",
    ],
)
def test_what_is_private_near_installed_software_stays_out(world, path):
    software = {"conda/bin/greet": GREET, "conda/conda-meta/history": "", ".local/lib/python3.11/a": ""}
    install(world, software | {path: DECOY}, "conda/bin")
    works_without_the_decoy(world, "test -e ~/.local/lib/python3.11/a; greet")


def test_a_packages_own_file_is_not_hidden_for_its_name(world):
    files = {"locales/auth.json": '{\n"password": "Password"\n}', "android/gradle.properties": "sdk=34\n"}
    world.commit({".gitignore": "node_modules\n"} | {f"node_modules/a/{name}": text for name, text in files.items()})
    assert printed(world, f"cd node_modules/a; cat {' '.join(files)}") == "".join(files.values())


def test_a_login_that_cannot_be_judged_by_its_content_is_hidden(world):
    world.commit({".gitignore": "node_modules\n", "node_modules/a/index.js": ""})
    (world.project / "node_modules/a/gradle.properties").write_text(f"token={DECOY}\n", encoding="utf-16")
    assert printed(world, "ls node_modules/a") == "index.js\n"


def test_a_conda_that_is_its_own_root_prefix_works_outside_the_home_folder(world):
    conda = world.root / "opt/conda"
    world.write({"bin/greet": GREET, "conda-meta/history": "", "envs/a/file": "", ".condarc": DECOY}, conda)
    (conda / "bin/greet").chmod(0o755)
    world.env |= {"MAMBA_ROOT_PREFIX": str(conda), "PATH": f"{world.env['PATH']}:{conda}/bin"}
    works_without_the_decoy(world, f"test -e {conda}/envs/a/file; greet")


def test_an_ignored_env_folder_is_lent_only_if_it_is_a_virtualenv(world):
    world.commit({".gitignore": "env/\nvenv/\ndeps/\n"})
    world.write(dict.fromkeys(["env/production.yml", "venv/a", "deps/a"], DECOY) | {"api/main.py": ""})
    shell(world, "python3 -m venv --without-pip api/env")
    works_without_the_decoy(world, "api/env/bin/python api/main.py")


@pytest.mark.parametrize(
    "path",
    [
        ".gradle/gradle.properties",
        ".venv/pip.conf",
        "node_modules/@a/b/c/d/.npmrc",
        "target/debug/.env",
        "vendor/deploy.pem",
    ],
)
def test_a_lent_folder_brings_its_contents_and_not_a_login(each_user, path):
    folder = path.split("/")[0]
    each_user.commit({".gitignore": f"{folder}/\n"})
    each_user.write({path: f"token={DECOY}\n", f"{folder}/a/cacert.pem": "cached"})
    works_without_the_decoy(each_user, f"grep cached {folder}/a/cacert.pem")
    for named in (folder, path):
        assert DECOY in printed(each_user, f"cat {path}", "--lend", named)


def test_a_login_that_appears_deep_in_a_lent_folder_between_turns_is_hidden_too(world):
    world.commit({".gitignore": "vendor/\n", "vendor/a/b/c/file": ""})
    # A folder that changed in the last two seconds is listed again whatever the cache says.
    shell(world, "sleep 2.1")
    world.turn("true")
    world.write({"vendor/a/b/c/.netrc": DECOY})
    works_without_the_decoy(world, "test -e vendor/a/b/c/file")


@pytest.mark.parametrize("place", ["project/vendor/org/x", "home/.cargo/git/checkouts/x/1", "home/.pyenv"])
def test_a_clone_brings_its_code_and_not_the_login_of_its_remote(world, place):
    world.commit({".gitignore": "vendor/\n", "Cargo.toml": ""})
    clone = world.root / place
    world.write({"greet.sh": GREET}, clone)
    script = f"git init -q; git add .; git commit -qm a; git remote add origin {LOGIN}; echo {LOGIN} >.git/FETCH_HEAD"
    shell(world, f"{script}; git config http.extraHeader {DECOY}", cwd=clone)
    works_without_the_decoy(world, f"git -C {clone} show HEAD:greet.sh")
    assert printed(world, f"git -C {clone} remote get-url origin") == "https://git.example.com/private.git\n"


@pytest.mark.parametrize(("target", "is_committed"), [("node_modules", True), ("documents", False)])
def test_a_link_named_like_a_lent_folder_brings_nothing_by_its_name(world, target, is_committed):
    world.write({f"private/{target}/notes.txt": DECOY}, world.home)
    world.commit({".gitignore": "node_modules\n"})
    (world.project / "node_modules").symlink_to(world.home / "private" / target)
    if is_committed:
        world.git("add", "-f", "node_modules")
    works_without_the_decoy(world, "true")


STATE = json.dumps({"terraform_version": "1.9.0", "outputs": {"password": {"value": DECOY}}})
UNTRACKED = {
    "shop-41d2.json": json.dumps({"type": "service_account", "private_key_id": DECOY, "private_key": PRIVATE_KEY}),
    "deploy/signing": PRIVATE_KEY + DECOY,
    "old-server.txt": f"\ufeff{DECOY}\n{PRIVATE_KEY}".replace("\n", "\r\n"),
    "terraform.tfstate.backup": STATE,
    "state-copy.json": STATE,
    ".envrc.local": f"export API_TOKEN={DECOY}\n",
    "notes.md": f"{DECOY} ghp_{noise(36)}\n",
    "fetch.sh": f"git clone {LOGIN}\n",
    "gradle.properties": f"repositoryToken={DECOY}\n",
}


@pytest.mark.parametrize("backend", ["local", "fly"])
def test_untracked_secrets_stay_out_and_files_that_only_speak_of_them_go_in(world, backend):
    if backend == "fly":
        world.emulator()
    world.write(UNTRACKED | {"keys.py": 'HEADER = "-----BEGIN PRIVATE KEY-----"\n', "a.json": '{"private_key": "x"}'})
    seen = printed(world, "git ls-files --others", "--backend", backend)
    assert seen.split() == ["a.json", "keys.py"]
    assert not any(DECOY.encode() in data for _, data in files_in(world.store).values())


def test_a_file_is_judged_again_whenever_it_changes_and_a_tracked_one_never(world):
    for text, listing in [("a", "README.md\nkey\n"), (PRIVATE_KEY, "README.md\n"), ("b", "README.md\nkey\n")]:
        world.write({"key": text})
        assert printed(world, "LC_ALL=C ls") == listing
    world.commit({"key": PRIVATE_KEY})
    assert printed(world, "cat key") == PRIVATE_KEY


def test_a_key_that_the_agent_makes_for_a_test_is_applied_and_verified(world):
    world.turn("cat >fixture", PRIVATE_KEY)
    world.cli("apply")
    world.cli("verify", "--tree", ".")


@pytest.mark.parametrize(
    ("name", "value"),
    [("API_TOKEN", DECOY), ("PGPASSWORD", DECOY), ("REMOTE", LOGIN), ("A", f"ghp_{noise(36)}"), ("B", "copied-value")],
)
def test_a_secret_that_is_given_by_value_is_kept_nowhere_and_not_exported(world, name, value):
    flags = ["--env", f"{name}={value}", "--keep-transcript"]
    world.env["CI_TOKEN"] = "copied-value"
    world.turn(f'echo "${name}"; git commit -q --allow-empty -m "Use ${name}"', *flags)
    assert not any(value.encode() in data for _, data in files_in(world.store).values())
    assert name in notices(world.turn(f'echo "${name}" >settings', *flags))["secret.found"]
    world.cli("export", world.root / "receipt", expect=1)


def test_a_secret_that_an_earlier_turn_left_in_a_sprite_is_still_searched_for(world):
    world.cli("sprite", "create", "dev")
    secret = {"env": {"API_TOKEN": DECOY}}
    world.turn("echo $API_TOKEN >~/login", "--sprite", "dev", "--env", "API_TOKEN", **secret)
    turn = world.turn('test -z "$API_TOKEN" && cp ~/login copy', "--sprite", "dev", **secret)
    assert "API_TOKEN" in notices(turn)["secret.found"]
    assert "API_TOKEN" in notices(world.turn("true", "--sprite", "dev"))["secret.not_searched"]


def test_a_virtualenv_is_activated_without_the_secrets_that_were_added_to_it(world):
    world.commit({".gitignore": ".venv\n"})
    shell(world, "python3 -m venv --without-pip .venv")
    shell(world, f"printf 'export API_TOKEN={DECOY}\\nexport MODE=test\\n' >>.venv/bin/activate")
    works_without_the_decoy(world, '. .venv/bin/activate; test "$MODE" = test')


def test_a_commits_subject_does_not_take_a_secret_from_the_prompt(world):
    world.turn("touch a", f"Log in with {DECOY}", "--env", f"API_TOKEN={DECOY}")
    world.cli("apply", "--commit")
    assert world.git("log", "-1", "--format=%s") == "Log in with ***\n"


def test_a_certificate_comes_without_the_key_beside_it(world):
    certificate = f"-----BEGIN CERTIFICATE-----\n{noise(64)}\n-----END CERTIFICATE-----\n"
    world.write({"company.pem": PRIVATE_KEY + certificate}, world.home)
    world.env["SSL_CERT_FILE"] = str(world.home / "company.pem")
    assert printed(world, "cat $SSL_CERT_FILE") == certificate


def test_etc_has_only_what_packages_shipped(world):
    copied = printed(world, "cd /etc/.packaged; find . -type f -printf '/etc/%P\n' | sort").split()
    shipped = shell(world, "dpkg-query -W -f '${Conffiles}\n' | cut -d' ' -f2").split()
    assert "/etc/login.defs" in copied and set(copied) <= set(shipped)
    assert printed(world, "cat /etc/login.defs") == shell(world, "cat /etc/login.defs")
    assert os.path.exists("/etc/shadow") and world.turn("test ! -e /etc/shadow -a ! -e /etc/hostname")

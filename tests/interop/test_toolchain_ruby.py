"""Ruby's bundler works inside as it does outside."""

import pytest
from support.observe import files_in
from support.toolchains import SECRET, assert_secret_stays_outside, on_both_sides, ordinary_world, outside, serve_files

USE_FIRST = """bundle exec ruby -e 'require "first"'"""
USE_BOTH = """bundle exec ruby -e 'require "first"; require "second"'"""
GEMSPEC = 'Gem::Specification.new("{0}", "1") {{ |s| s.summary = "{0}"; s.author = "me"; s.files = ["lib/{0}.rb"] }}\n'


@pytest.fixture
def world():
    """As root, RubyGems would write to the machine's own gem folder."""
    yield from ordinary_world()


@pytest.fixture
def source(world, serve):
    """A source of the gems `first` and `second`. The project's Gemfile names it, and asks for `first`."""
    folder, server = world.root / "source", serve_files(serve)
    for name in ["first", "second"]:
        world.write({f"{name}.gemspec": GEMSPEC.format(name), f"lib/{name}.rb": f"puts '{name}'\n"}, folder)
    build = "mkdir gems; for name in first second; do gem build $name.gemspec -o gems/$name-1.gem; done"
    outside(world, f"{build}; gem generate_index", cwd=folder)
    server.files |= {path.decode(): contents for path, (_, contents) in files_in(folder).items()}
    world.commit({"Gemfile": f"source '{server.url}'\ngem 'first'\n", ".gitignore": "/vendor/bundle\n/.bundle\n"})
    return server


def test_bundler_runs_offline_with_the_gems_in_the_users_home(world, source):
    outside(world, f"gem install --user-install --no-document --local {world.root}/source/gems/first-1.gem")
    assert on_both_sides(world, f"bundle check >&2; {USE_FIRST}") == "first\n"


def test_bundler_runs_offline_with_the_gems_in_the_project_when_its_ignored_settings_are_lent(world, source):
    outside(world, "bundle config set --local path vendor/bundle; bundle install")
    script = f"bundle install --local >&2; {USE_FIRST}"
    assert on_both_sides(world, script, "--lend", ".bundle") == "first\n"


def test_bundler_adds_a_gem_where_the_users_settings_say_without_their_password(world, source):
    outside(world, f"bundle config set --global gems.example.invalid me:{SECRET}")
    outside(world, "bundle config set --global path vendor/bundle; bundle install")
    script = f"bundle add second >&2; {USE_BOTH}"
    assert on_both_sides(world, script, "--allow-host", source.address) == "first\nsecond\n"
    assert_secret_stays_outside(world)


def test_bundler_adds_a_gem_to_the_users_gem_home(world, source):
    world.env["GEM_HOME"] = str(world.home / "gems")
    outside(world, "bundle install")
    script = f"bundle add second >&2; {USE_BOTH}"
    assert on_both_sides(world, script, "--allow-host", source.address) == "first\nsecond\n"

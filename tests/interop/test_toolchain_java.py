"""Java, Maven and Gradle work inside as they do outside."""

import pytest
from support.toolchains import (
    SECRET,
    assert_secret_stays_outside,
    on_both_sides,
    outside,
    serve_files,
    use,
    zip_of,
)

GET = """
import java.net.URI;
import java.net.http.*;

class Get {
    public static void main(String[] arguments) throws Exception {
        var request = HttpRequest.newBuilder(URI.create(arguments[0])).build();
        System.out.print(HttpClient.newHttpClient().send(request, HttpResponse.BodyHandlers.ofString()).body());
    }
}
"""
SETTINGS = """<settings>
  <servers><server><id>company</id><username>me</username><password>{password}</password></server></servers>
  <mirrors><mirror><id>company</id><mirrorOf>*</mirrorOf><url>{url}</url></mirror></mirrors>
</settings>
"""
BUILD_GRADLE = """
plugins {{ id 'application' }}
repositories {{ maven {{ url = '{url}'; allowInsecureProtocol = true }} }}
dependencies {{ implementation 'example:greeting:1' }}
application {{ mainClass = 'App' }}
"""
APP = """
class App {
    public static void main(String[] arguments) throws Exception {
        App.class.getResourceAsStream("/greeting.txt").transferTo(System.out);
    }
}
"""


@pytest.fixture
def account(world):
    """Variables for outside only. Java takes its home from the account, not from HOME, and a world has no account."""
    return {"JAVA_TOOL_OPTIONS": f"-Duser.home={world.home}"}


def coordinates(name, version):
    return f"<groupId>example</groupId><artifactId>{name}</artifactId><version>{version}</version>"


def pom(body, packaging="pom"):
    return f"<project><modelVersion>4.0.0</modelVersion>{body}<packaging>{packaging}</packaging></project>\n"


# Maven needs a parent to read a project at all, and no plugin to fetch it.
CHILD = pom(f"<parent>{coordinates('base', 1)}</parent><artifactId>app</artifactId>")


@pytest.fixture
def repository(serve):
    """A Maven repository with two versions of the parent `base` and of the library `greeting`."""
    server = serve_files(serve)
    for version in [1, 2]:
        greeting = f"example/greeting/{version}/greeting-{version}"
        server.files |= {
            f"example/base/{version}/base-{version}.pom": pom(coordinates("base", version)),
            f"{greeting}.pom": pom(coordinates("greeting", version), "jar"),
            f"{greeting}.jar": zip_of({"greeting.txt": f"hello {version}\n"}),
        }
    return server


def test_java_reaches_an_allowed_host(world, serve):
    """anthropics/claude-code#13372: Java does not read HTTP_PROXY."""
    server = serve()
    world.write({"Get.java": GET})
    assert on_both_sides(world, f"java Get.java {server.url}", "--allow-host", server.address) == "reached\n"


def test_maven_builds_offline_from_the_users_repository(world, account):
    """RisorseArtificiali/lince#286."""
    world.write({".m2/repository/example/base/1/base-1.pom": pom(coordinates("base", 1))}, world.home)
    world.write({"pom.xml": CHILD})
    on_both_sides(world, "mvn --quiet --offline validate >&2", outside_env=account)


@pytest.fixture
def mirrored(world, account, repository):
    """The user has built the project, through the mirror in their settings."""
    world.write({".m2/settings.xml": SETTINGS.format(password=SECRET, url=repository.url)}, world.home)
    world.write({"pom.xml": CHILD})
    outside(world, "mvn --quiet validate", env=account)


def test_maven_fetches_from_the_users_mirror_without_their_password(world, account, repository, mirrored):
    script = "sed -i 's/<version>1/<version>2/' pom.xml; mvn --quiet validate >&2; ls ~/.m2/repository/example/base"
    assert on_both_sides(world, script, "--allow-host", repository.address, outside_env=account) == "1\n2\n"
    assert_secret_stays_outside(world)


def test_maven_uses_offline_what_the_user_fetched_from_a_mirror(world, account, mirrored):
    # Maven records the id of the mirror that a file came from, and refuses the file if the settings lack that id.
    on_both_sides(world, "mvn --quiet --offline validate >&2", outside_env=account)


def test_gradle_builds_offline_from_the_users_cache_and_then_fetches_a_newer_library(world, account, repository):
    # One test does both, since each start of Gradle takes ten seconds, even with these options for its JVM.
    use(world, "gradle")
    world.write({".gradle/gradle.properties": f"companyPassword={SECRET}\n"}, world.home)
    world.write(
        {
            ".gitignore": ".gradle\nbuild\n",
            "gradle.properties": "org.gradle.jvmargs=-XX:TieredStopAtLevel=1 -XX:+UseSerialGC\n",
            "settings.gradle": "rootProject.name = 'app'\n",
            "build.gradle": BUILD_GRADLE.format(url=repository.url),
            "src/main/java/App.java": APP,
        }
    )
    outside(world, "gradle --no-daemon --quiet run", env=account)
    script = "trap 'gradle --stop >&2' EXIT; gradle --quiet --offline clean run; "
    script += "sed -i s/greeting:1/greeting:2/ build.gradle; gradle --quiet run"
    output = on_both_sides(world, script, "--allow-host", repository.address, outside_env=account)
    assert output == "hello 1\nhello 2\n"
    assert_secret_stays_outside(world)

//! The ecosystems whose tools work in a sandbox: a row each, with all that is known of it.

use std::sync::LazyLock;

use crate::secrets::settings::Format;

#[derive(Clone, Copy)]
pub struct Ecosystem {
    pub name: &'static str,
    /// A project with a file of one of these names, at any depth, gets the caches.
    pub manifests: &'static [&'static str],
    /// The names that its tools reserve in a project. An ignored path with one is lent, and so is
    /// what is ignored directly in a folder with one, such as `vendor/bundle`.
    pub reserved: &'static [&'static str],
    /// How the names end of what its tools build among a project's files. Those that are ignored
    /// are lent.
    pub built: &'static [&'static str],
    /// An ignored folder of any name is lent if it has one of these in it.
    pub markers: &'static [&'static str],
    /// Installed software, which every sandbox gets.
    pub tools: &'static [Place],
    /// These hold other projects' code too.
    pub caches: &'static [Place],
    /// Each is a file, of which only the harmless keys go in.
    pub settings: &'static [(Place, Format)],
    /// Passed on, without any login in them.
    pub variables: &'static [&'static str],
}

/// Where a tool keeps something of the user's.
#[derive(Clone, Copy)]
pub struct Place {
    /// The variable that names it, if there is one.
    pub variable: &'static str,
    /// Its default, from the home folder, if it has one. The XDG variables move their folders.
    pub default: &'static str,
    /// What of it is shown, as globs; all, if nothing is listed.
    pub parts: &'static [&'static str],
    /// The installations and git repositories in it, as globs. Their logins are hidden.
    pub nested: &'static [&'static str],
    /// Variables that must name its one part.
    pub part_variables: &'static [&'static str],
}

const fn place(variable: &'static str, default: &'static str) -> Place {
    Place {
        variable,
        default,
        parts: &[],
        nested: &[],
        part_variables: &[],
    }
}

impl Place {
    const fn only(self, parts: &'static [&'static str]) -> Self {
        Self { parts, ..self }
    }

    const fn with(self, nested: &'static [&'static str]) -> Self {
        Self { nested, ..self }
    }

    const fn named_by(self, part_variables: &'static [&'static str]) -> Self {
        Self {
            part_variables,
            ..self
        }
    }
}

const NOTHING: Ecosystem = Ecosystem {
    name: "",
    manifests: &[],
    reserved: &[],
    built: &[],
    markers: &[],
    tools: &[],
    caches: &[],
    settings: &[],
    variables: &[],
};

const CARGO_KEYS: Format = Format::Toml(&[
    "alias",
    "build",
    "net",
    "profile",
    "registries",
    "resolver",
    "source",
    "target",
]);
const NPM_KEYS: Format = Format::Lines(&[
    "cafile",
    "ignore-scripts",
    "legacy-peer-deps",
    "prefix",
    "registry",
    "save-exact",
    "store-dir",
]);
const PIP_KEYS: Format = Format::Lines(&["cert", "extra-index-url", "index-url", "trusted-host"]);
pub const MAVEN_KEYS: Format = Format::Xml(&["mirrors", "offline", "pluginGroups"]);
pub const BUNDLER_KEYS: Format = Format::Lines(&[
    "BUNDLE_DEPLOYMENT",
    "BUNDLE_FROZEN",
    "BUNDLE_MIRROR__*",
    "BUNDLE_PATH",
    "BUNDLE_WITH",
    "BUNDLE_WITHOUT",
]);

pub static ALL: [Ecosystem; 14] = [
    Ecosystem {
        name: "Rust",
        manifests: &["Cargo.toml"],
        reserved: &["target"],
        tools: &[
            place("RUSTUP_HOME", ".rustup"),
            place("CARGO_HOME", ".cargo").only(&["bin"]),
        ],
        caches: &[place("CARGO_HOME", ".cargo")
            .only(&["registry", "git"])
            .with(&["git/db/*", "git/checkouts/*/*"])],
        settings: &[(
            place("CARGO_HOME", ".cargo").only(&["config.toml", "config"]),
            CARGO_KEYS,
        )],
        variables: &["RUSTUP_TOOLCHAIN", "RUSTFLAGS", "CARGO_NET_OFFLINE"],
        ..NOTHING
    },
    Ecosystem {
        name: "Node",
        manifests: &["package.json", "deno.json"],
        reserved: &[
            "node_modules",
            ".pnpm-store",
            ".yarn",
            ".pnp.cjs",
            ".pnp.loader.mjs",
        ],
        tools: &[
            place("NVM_DIR", ".nvm")
                .only(&["versions", "alias", "nvm.sh", "nvm-exec"])
                .with(&["versions/node/*"]),
            place("VOLTA_HOME", ".volta").with(&["tools/image/node/*"]),
            place("FNM_DIR", ".local/share/fnm").with(&["node-versions/*/installation"]),
            place("BUN_INSTALL", ".bun").only(&["bin", "install/global"]),
            place("PNPM_HOME", ".local/share/pnpm").only(&["bin", "global", "nodejs", ".tools"]),
            place("COREPACK_HOME", ".cache/node/corepack"),
            place("PLAYWRIGHT_BROWSERS_PATH", ".cache/ms-playwright"),
        ],
        caches: &[
            place("npm_config_cache", ".npm").only(&["_cacache", "_npx"]),
            // pnpm gives up a store that it cannot make hard links from, unless it is told to use
            // it.
            place("PNPM_HOME", ".local/share/pnpm")
                .only(&["store"])
                .named_by(&["pnpm_config_store_dir"]),
            place("", ".cache/pnpm"),
            place("YARN_CACHE_FOLDER", ""),
            place("", ".cache/yarn"),
            place("YARN_GLOBAL_FOLDER", "").only(&["cache", "metadata"]),
            place("", ".yarn/berry").only(&["cache", "metadata"]),
            place("BUN_INSTALL", ".bun").only(&["install/cache"]),
            place("DENO_DIR", ".cache/deno").only(&["npm", "remote"]),
            place("", ".cache/node-gyp"),
        ],
        settings: &[
            (place("NPM_CONFIG_USERCONFIG", ".npmrc"), NPM_KEYS),
            (place("", ".config/pnpm/rc"), NPM_KEYS),
            (place("", ".yarnrc"), NPM_KEYS),
            (
                place("", ".yarnrc.yml"),
                Format::Lines(&["npmRegistryServer", "unsafeHttpWhitelist"]),
            ),
        ],
        variables: &[
            "npm_config_registry",
            "NPM_CONFIG_REGISTRY",
            "NPM_CONFIG_PREFIX",
        ],
        ..NOTHING
    },
    Ecosystem {
        name: "pnpm",
        manifests: &["pnpm-lock.yaml", "pnpm-workspace.yaml"],
        // Before version 11 it reads only this variable, of which npm complains.
        caches: &[place("PNPM_HOME", ".local/share/pnpm")
            .only(&["store"])
            .named_by(&["npm_config_store_dir"])],
        ..NOTHING
    },
    Ecosystem {
        name: "Python",
        manifests: &["pyproject.toml", "setup.py", "requirements.txt", "Pipfile"],
        reserved: &[".venv", ".tox", ".nox", "__pypackages__"],
        built: &["-linux-gnu.so", "-linux-musl.so", ".abi3.so", ".egg-info"],
        markers: &["pyvenv.cfg"],
        tools: &[
            place("PYENV_ROOT", ".pyenv").with(&["versions/*", "plugins/*"]),
            place("UV_PYTHON_INSTALL_DIR", ".local/share/uv/python"),
            place("UV_TOOL_DIR", ".local/share/uv/tools"),
            place("PIPX_HOME", ".local/share/pipx")
                .only(&["venvs", "shared"])
                .with(&["venvs/*"]),
            place("PYTHONUSERBASE", ".local").only(&["lib/python*"]),
        ],
        caches: &[
            place("PIP_CACHE_DIR", ".cache/pip"),
            place("UV_CACHE_DIR", ".cache/uv").with(&["git-v0/db/*", "git-v0/checkouts/*/*"]),
            place("POETRY_CACHE_DIR", ".cache/pypoetry")
                .with(&["virtualenvs/*", "virtualenvs/*/src/*"]),
            place("WORKON_HOME", ".local/share/virtualenvs").with(&["*", "*/src/*"]),
        ],
        settings: &[
            (place("PIP_CONFIG_FILE", ""), PIP_KEYS),
            (place("", ".config/pip/pip.conf"), PIP_KEYS),
            (place("", ".pip/pip.conf"), PIP_KEYS),
            (
                place("", ".config/uv/uv.toml"),
                Format::Toml(&["index", "index-url", "extra-index-url", "native-tls"]),
            ),
            (place("", ".python-version"), Format::Plain),
        ],
        variables: &[
            "PYENV_VERSION",
            "VIRTUAL_ENV",
            "PIP_INDEX_URL",
            "UV_INDEX_URL",
            "UV_DEFAULT_INDEX",
            "UV_PYTHON",
        ],
    },
    Ecosystem {
        name: "conda",
        manifests: &["environment.yml", "environment.yaml", "pixi.toml"],
        reserved: &[".pixi"],
        built: &[],
        markers: &["conda-meta"],
        tools: &[
            place("", ".conda").only(&["envs"]).with(&["envs/*"]),
            place("MAMBA_ROOT_PREFIX", "micromamba")
                .only(&["envs"])
                .with(&["envs/*"]),
        ],
        caches: &[
            place("CONDA_PKGS_DIRS", ".conda/pkgs"),
            place("MAMBA_ROOT_PREFIX", "micromamba").only(&["pkgs"]),
            place("", ".cache/rattler"),
        ],
        settings: &[(
            place("CONDARC", ".condarc"),
            Format::Lines(&["channels", "channel_alias", "channel_priority"]),
        )],
        variables: &["CONDA_PREFIX", "CONDA_DEFAULT_ENV", "CONDA_EXE"],
    },
    Ecosystem {
        name: "Go",
        manifests: &["go.mod"],
        reserved: &["vendor"],
        tools: &[place("GOROOT", "")],
        caches: &[
            place("GOMODCACHE", "").with(&["cache/vcs/*"]),
            place("GOPATH", "go")
                .only(&["pkg/mod", "pkg/sumdb"])
                .with(&["pkg/mod/cache/vcs/*"]),
            place("GOCACHE", ".cache/go-build"),
        ],
        settings: &[(
            place("GOENV", ".config/go/env"),
            Format::Lines(&[
                "GOFLAGS",
                "GONOSUMDB",
                "GOPRIVATE",
                "GOPROXY",
                "GOSUMDB",
                "GOTOOLCHAIN",
            ]),
        )],
        variables: &[
            "GOFLAGS",
            "GONOSUMDB",
            "GOPRIVATE",
            "GOPROXY",
            "GOSUMDB",
            "GOTOOLCHAIN",
            "CGO_ENABLED",
        ],
        ..NOTHING
    },
    Ecosystem {
        name: "Java",
        manifests: &[
            "pom.xml",
            "build.gradle",
            "build.gradle.kts",
            "settings.gradle",
            "settings.gradle.kts",
        ],
        reserved: &[".gradle"],
        tools: &[
            place("JAVA_HOME", ""),
            place("ANDROID_HOME", ""),
            place("SDKMAN_DIR", ".sdkman")
                .only(&["candidates"])
                .with(&["candidates/*/*"]),
        ],
        caches: &[
            place("", ".m2").only(&["repository", "wrapper"]),
            place("GRADLE_USER_HOME", ".gradle").only(&["caches", "wrapper", "jdks"]),
        ],
        settings: &[(place("", ".m2/settings.xml"), MAVEN_KEYS)],
        ..NOTHING
    },
    Ecosystem {
        name: "Ruby",
        manifests: &["Gemfile"],
        reserved: &[".bundle", "vendor"],
        tools: &[
            place("RBENV_ROOT", ".rbenv").with(&["plugins/*"]),
            place("", ".rvm").only(&["rubies", "gems", "wrappers"]),
            place("GEM_HOME", ""),
            place("", "/var/lib/gems"),
            place("", ".gem").only(&["ruby"]),
            place("", ".local/share/gem").only(&["ruby"]),
        ],
        caches: &[place("", ".bundle/cache").with(&["git/*"])],
        settings: &[
            (place("", ".bundle/config"), BUNDLER_KEYS),
            (place("", ".ruby-version"), Format::Plain),
        ],
        variables: &["RBENV_VERSION", "GEM_PATH", "BUNDLE_PATH"],
        ..NOTHING
    },
    Ecosystem {
        name: "C",
        tools: &[place("", ".local").only(&["include", "lib/*.a", "lib/*.so*", "lib/pkgconfig"])],
        variables: &[
            "CC",
            "CXX",
            "CFLAGS",
            "CXXFLAGS",
            "CPPFLAGS",
            "LDFLAGS",
            "PKG_CONFIG_PATH",
        ],
        ..NOTHING
    },
    Ecosystem {
        name: "Elixir",
        manifests: &["mix.exs"],
        reserved: &["_build"],
        tools: &[place("MIX_HOME", ".mix").only(&["archives", "elixir"])],
        caches: &[place("HEX_HOME", ".hex").only(&["packages"])],
        ..NOTHING
    },
    Ecosystem {
        name: ".NET",
        manifests: &["global.json", "Directory.Build.props", "packages.lock.json"],
        tools: &[place("DOTNET_ROOT", "")],
        caches: &[place("NUGET_PACKAGES", ".nuget/packages")],
        ..NOTHING
    },
    Ecosystem {
        name: "mise",
        tools: &[
            place("MISE_DATA_DIR", ".local/share/mise")
                .only(&["installs", "shims", "plugins"])
                .with(&["installs/*/*", "plugins/*"]),
            place("MISE_STATE_DIR", ".local/state/mise").only(&["trusted-configs"]),
        ],
        settings: &[(
            place("MISE_CONFIG_DIR", ".config/mise").only(&["config.toml"]),
            Format::Toml(&["alias", "settings", "tools"]),
        )],
        ..NOTHING
    },
    Ecosystem {
        name: "asdf",
        tools: &[place("ASDF_DATA_DIR", ".asdf").with(&["installs/*/*", "plugins/*"])],
        settings: &[
            (place("", ".tool-versions"), Format::Plain),
            (
                place("ASDF_CONFIG_FILE", ".asdfrc"),
                Format::Lines(&["legacy_version_file"]),
            ),
        ],
        variables: &["ASDF_DIR"],
        ..NOTHING
    },
    Ecosystem {
        name: "pre-commit",
        manifests: &[".pre-commit-config.yaml"],
        caches: &[place("PRE_COMMIT_HOME", ".cache/pre-commit").with(&["*"])],
        ..NOTHING
    },
];

/// A folder with a name that people use too, which is lent if this manifest lies beside it.
pub const FOLDERS_BESIDE: [(&str, &str); 2] = [("deps", "mix.exs"), ("deps", "rebar.config")];

/// It is searched for every file of a project.
static BY_MANIFEST: LazyLock<Vec<(&[u8], &Ecosystem)>> = LazyLock::new(|| {
    let rows = ALL.iter().flat_map(|ecosystem| {
        ecosystem
            .manifests
            .iter()
            .map(move |name| (name.as_bytes(), ecosystem))
    });
    rows.collect()
});

/// The ecosystem that has a manifest of this name.
pub fn of_manifest(name: &[u8]) -> Option<&'static Ecosystem> {
    let is_it = |manifest: &[u8]| manifest.first() == name.first() && manifest == name;
    BY_MANIFEST
        .iter()
        .find(|(manifest, _)| is_it(manifest))
        .map(|(_, ecosystem)| *ecosystem)
}

pub fn is_reserved(path: &std::path::Path) -> bool {
    ALL.iter()
        .flat_map(|ecosystem| ecosystem.reserved)
        .any(|name| path.ends_with(name))
}

pub fn is_built(name: &[u8]) -> bool {
    ALL.iter()
        .flat_map(|ecosystem| ecosystem.built)
        .any(|ending| name.ends_with(ending.as_bytes()))
}

//! The places that an ecosystem's row names.

use std::path::{Path, PathBuf};

use run_agent_project::ecosystems::{Ecosystem, Place};
use run_agent_project::secrets::settings;
use run_agent_project::secrets::settings::Format;
use run_agent_sprite::Form;

use super::{Finder, glob, logins};

const XDG_FOLDERS: [(&str, &str); 4] = [
    ("XDG_CACHE_HOME", ".cache"),
    ("XDG_CONFIG_HOME", ".config"),
    ("XDG_DATA_HOME", ".local/share"),
    ("XDG_STATE_HOME", ".local/state"),
];
/// The keys under which a settings file names a certificate authority's file.
const CERTIFICATE_KEYS: [&str; 2] = ["cafile", "cert"];

impl Finder<'_> {
    pub(super) fn xdg_folders(&mut self) {
        for (variable, usual) in XDG_FOLDERS {
            let moved = self
                .absolute_variable(variable)
                .inspect(|folder| self.set(variable, folder));
            // The usual one may be a link to another disk.
            self.make_writable(&moved.unwrap_or_else(|| self.home.join(usual)), variable);
        }
    }

    pub(super) fn ecosystem(&mut self, ecosystem: &Ecosystem) {
        let name = ecosystem.name;
        for place in ecosystem.tools {
            for (path, nested) in self.parts_of(place) {
                self.show_installed(&path, &nested, &format!("installed software ({name})"));
            }
        }
        let has_caches = (self.wanted.caches)(ecosystem);
        for place in ecosystem.caches.iter().filter(|_| has_caches) {
            for (path, nested) in self.parts_of(place) {
                let reason = format!("a package cache, since the project has a {name} manifest");
                if let Some(shared) = self.show(&path, Form::CopyOnWrite, &reason) {
                    shared.hidden = logins::in_installations(&shared.source, &nested);
                    place
                        .part_variables
                        .iter()
                        .for_each(|variable| self.set(variable, &path));
                }
            }
        }
        for (place, format) in ecosystem.settings {
            for (path, _) in self.parts_of(place) {
                self.show_settings(&path, *format, name);
            }
        }
        ecosystem
            .variables
            .iter()
            .for_each(|variable| self.pass(variable));
    }

    fn absolute_variable(&self, name: &str) -> Option<PathBuf> {
        self.wanted
            .environment
            .path(name)
            .filter(|path| path.is_absolute())
    }

    fn locate(&self, place: &Place) -> Option<PathBuf> {
        let moved = XDG_FOLDERS.iter().find_map(|(variable, usual)| {
            let inner = Path::new(place.default).strip_prefix(usual).ok()?;
            Some(self.absolute_variable(variable)?.join(inner))
        });
        let default =
            || moved.or_else(|| (!place.default.is_empty()).then(|| self.home.join(place.default)));
        self.absolute_variable(place.variable)
            .or_else(default)
            .filter(|path| path.exists())
    }

    /// The paths to show of a place that exists, each with the patterns of what is nested in it.
    fn parts_of(&mut self, place: &Place) -> Vec<(PathBuf, Vec<&'static str>)> {
        let Some(path) = self.locate(place) else {
            return Vec::new();
        };
        // Even a default is spelled out, since an agent's CLI may move the XDG folders for itself.
        self.set(place.variable, &path);
        if place.parts.is_empty() {
            return vec![(path, place.nested.into())];
        }
        self.make_writable(&path, "a tool's own folder, empty");
        let nested_in = |part: &str| {
            place
                .nested
                .iter()
                .filter_map(|all| all.strip_prefix(part)?.strip_prefix('/'))
                .collect()
        };
        let found = |part: &&'static str| {
            glob(&path, part)
                .into_iter()
                .map(|inner| (path.join(inner), nested_in(part)))
                .collect::<Vec<_>>()
        };
        place.parts.iter().flat_map(found).collect()
    }

    /// Tools write locks and logs beside their caches. In the home folder, they can already.
    fn make_writable(&mut self, folder: &Path, reason: &str) {
        let is_elsewhere =
            |folder: PathBuf| !folder.starts_with(&self.home) && !self.is_too_wide(&folder);
        if folder.is_dir() && folder.canonicalize().is_ok_and(is_elsewhere) {
            self.show(folder, Form::Empty, reason);
        }
    }

    fn show_settings(&mut self, path: &Path, format: Format, ecosystem: &str) {
        let Some(text) = logins::without_secrets(path, format) else {
            return;
        };
        for (_, file) in text
            .lines()
            .map(settings::key_and_value)
            .filter(|(key, _)| CERTIFICATE_KEYS.contains(key))
        {
            self.show_certificates(Path::new(file));
        }
        self.show_text(
            path,
            text,
            &format!("settings ({ecosystem}), with only the keys that builds need"),
        );
    }

    /// A dotfile is often a link into a checkout, of which nothing need be shown.
    pub(super) fn show_text(&mut self, path: &Path, text: String, reason: &str) {
        let Some((folder, links)) = path.parent().and_then(super::links::follow) else {
            return;
        };
        let place = folder.join(path.file_name().unwrap_or_default());
        let is_link_in_view = self.is_shown(&place) && place.is_symlink();
        if !is_link_in_view && (self.wanted.admit)(&place) {
            self.add_links(links, reason);
            self.shared.push(run_agent_sprite::Shared::new(
                place,
                Form::Text(text),
                reason,
            ));
        }
    }
}

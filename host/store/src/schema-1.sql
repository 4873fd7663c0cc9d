-- `pack` 0 means that `offset` is a row of `inline_objects`.
CREATE TABLE objects (id BLOB PRIMARY KEY, pack INTEGER NOT NULL, offset INTEGER NOT NULL, size INTEGER NOT NULL) WITHOUT ROWID;
CREATE TABLE inline_objects (number INTEGER PRIMARY KEY, bytes BLOB NOT NULL);

CREATE TABLE turns (
  number INTEGER PRIMARY KEY AUTOINCREMENT,
  id TEXT NOT NULL UNIQUE,
  project TEXT NOT NULL,
  resume_key TEXT,
  time INTEGER NOT NULL,
  record TEXT NOT NULL
);
CREATE INDEX turns_by_project ON turns (project);
CREATE INDEX turns_by_resume_key ON turns (resume_key) WHERE resume_key IS NOT NULL;

CREATE TABLE unfinished_turns (id TEXT PRIMARY KEY, record TEXT NOT NULL) WITHOUT ROWID;
CREATE TABLE unfinished_applies (project TEXT PRIMARY KEY, record TEXT NOT NULL);
CREATE TABLE sprites (scope TEXT, name TEXT, record TEXT NOT NULL, PRIMARY KEY (scope, name)) WITHOUT ROWID;
CREATE TABLE checkpoints (
  sprite TEXT, number INTEGER, comment TEXT NOT NULL, tree BLOB NOT NULL, time INTEGER NOT NULL,
  PRIMARY KEY (sprite, number)
) WITHOUT ROWID;
CREATE TABLE private_gits (project TEXT PRIMARY KEY, time INTEGER NOT NULL, record TEXT NOT NULL) WITHOUT ROWID;

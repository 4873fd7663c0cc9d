DROP TABLE private_gits;
CREATE TABLE git_cache (name TEXT PRIMARY KEY, time INTEGER NOT NULL, record TEXT NOT NULL) WITHOUT ROWID;

-- The turn whose patch was last printed in each project, until one is applied there.
CREATE TABLE shown_turns (project TEXT PRIMARY KEY, turn TEXT NOT NULL) WITHOUT ROWID;

-- A sprite that was kept with no turn to its name has the only copy of that turn's work.
UPDATE sprites SET record = json_set(record, '$.purpose', 'uncollected')
WHERE record ->> '$.purpose' = 'inspection' AND record ->> '$.head' IS NULL;

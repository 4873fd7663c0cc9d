DROP TABLE private_gits;
CREATE TABLE git_cache (name TEXT PRIMARY KEY, time INTEGER NOT NULL, record TEXT NOT NULL) WITHOUT ROWID;

-- The turn whose patch was last printed in each project, until one is applied there.
CREATE TABLE shown_turns (project TEXT PRIMARY KEY, turn TEXT NOT NULL) WITHOUT ROWID;

-- A sprite that was kept with no turn to its name has the only copy of that turn's work.
UPDATE sprites SET record = json_set(record, '$.purpose', 'uncollected')
WHERE json_valid(record) AND record ->> '$.purpose' = 'inspection' AND record ->> '$.head' IS NULL;

-- A sprite that an agent has had says so itself, by having a checkpoint on record.
UPDATE sprites SET record = json_set(record, '$.heads', json_object(begun.checkpoint, NULL))
FROM (
  SELECT record ->> '$.scope' AS scope, record ->> '$.sprite' AS name, record ->> '$.checkpoint' AS checkpoint
  FROM unfinished_turns WHERE json_valid(record)
) AS begun
WHERE (sprites.scope, sprites.name) = (begun.scope, begun.name) AND begun.checkpoint IS NOT NULL
  AND json_valid(record) AND record ->> '$.purpose' = 'turn';

-- Changes of several steps that have begun, and are not known to be whole.
CREATE TABLE intents (
  number INTEGER PRIMARY KEY, kind TEXT NOT NULL, subject TEXT NOT NULL, time INTEGER NOT NULL, record TEXT NOT NULL
);
INSERT INTO intents (kind, subject, time, record) SELECT 'apply', project, unixepoch(), record FROM unfinished_applies;
DROP TABLE unfinished_applies;

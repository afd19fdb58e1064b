SET statement_timeout = 0;
SET lock_timeout = 0;
SET idle_in_transaction_session_timeout = 0;
SET client_encoding = 'UTF8';
SET standard_conforming_strings = on;
SELECT pg_catalog.set_config('search_path', '', false);
SET check_function_bodies = false;
SET xmloption = content;
SET client_min_messages = warning;
SET row_security = off;

SET default_tablespace = '';

SET default_table_access_method = heap;

CREATE TABLE public.seawall_jobs (
    id text NOT NULL,
    queue text NOT NULL,
    task text NOT NULL,
    state text NOT NULL,
    rank bigint DEFAULT 0 NOT NULL,
    priority bigint DEFAULT 0 NOT NULL,
    run_at bigint NOT NULL,
    enqueued_at bigint NOT NULL,
    fence bigint DEFAULT 0 NOT NULL,
    attempts bigint DEFAULT 0 NOT NULL,
    cancelling bigint DEFAULT 0 NOT NULL,
    lease_until bigint,
    expires_at bigint,
    finished_at bigint,
    worker text,
    key text,
    metadata text,
    payload text,
    result text,
    error text,
    traceback text
)
WITH (autovacuum_vacuum_scale_factor='0.02');


CREATE TABLE public.seawall_journal (
    job text NOT NULL,
    base bigint NOT NULL,
    at bigint NOT NULL,
    entries text NOT NULL
);


CREATE TABLE public.seawall_leases (
    name text NOT NULL,
    holder text NOT NULL,
    bid text NOT NULL,
    fence bigint NOT NULL,
    elected_at bigint NOT NULL,
    expires_at bigint NOT NULL
);


CREATE TABLE public.seawall_plans (
    workflow text NOT NULL,
    plan text NOT NULL,
    version bigint NOT NULL,
    outline text NOT NULL,
    retention bigint NOT NULL,
    served_until bigint NOT NULL
);


CREATE TABLE public.seawall_queue_depths (
    name text NOT NULL,
    held bigint NOT NULL,
    recount_at bigint NOT NULL
);


CREATE TABLE public.seawall_queue_promises (
    queue text NOT NULL,
    xid text NOT NULL,
    jobs bigint NOT NULL
);


CREATE TABLE public.seawall_queues (
    name text NOT NULL,
    paused bigint DEFAULT 0 NOT NULL
);


CREATE TABLE public.seawall_runs (
    job text NOT NULL,
    workflow text NOT NULL,
    plan text NOT NULL,
    status text NOT NULL,
    length bigint NOT NULL,
    writer text NOT NULL,
    started_at bigint NOT NULL,
    updated_at bigint NOT NULL,
    due bigint,
    awaiting text,
    trouble text
)
WITH (autovacuum_vacuum_scale_factor='0.02');


CREATE TABLE public.seawall_shared (
    board text NOT NULL,
    name text NOT NULL,
    text text NOT NULL,
    expires bigint NOT NULL,
    revision bigint NOT NULL
);


CREATE TABLE public.seawall_versions (
    feature text NOT NULL,
    version bigint NOT NULL
);


INSERT INTO public.seawall_jobs VALUES ('663eba646c1580c129f0829ad3c', 'mail', 'send', 'delayed', 0, 0, 1798714218383304000, 1798713618383304000, 0, 0, 0, NULL, NULL, NULL, NULL, NULL, NULL, '[["due soon"],{}]', NULL, NULL, NULL);
INSERT INTO public.seawall_jobs VALUES ('663eba646c301259a720fc007b5', 'mail', 'send', 'delayed', 3, -3, 1801305618383732000, 1798713618383732000, 0, 0, 0, NULL, NULL, NULL, NULL, 'far', NULL, '[["due in a month"],{}]', NULL, NULL, NULL);
INSERT INTO public.seawall_jobs VALUES ('663eba646c458c65c13f30de612', 'mail', 'send', 'cancelled', 0, 0, 1798717218384059000, 1798713618384059000, 0, 0, 1, NULL, NULL, 1798713618384663000, NULL, NULL, NULL, '[["cancelled"],{}]', NULL, NULL, NULL);
INSERT INTO public.seawall_jobs VALUES ('663eba646cc73a43b07ce822d8e', 'paused', 'report', 'ready', 0, 0, 1798713618386192000, 1798713618386192000, 0, 0, 0, NULL, NULL, NULL, NULL, NULL, NULL, '[["ready"],{"note":"it''s é🌊 \"quoted\" \\ :name {braces}\n"}]', NULL, NULL, NULL);
INSERT INTO public.seawall_jobs VALUES ('663eba646cdf4197c274307efc1', 'paused', 'report', 'ready', -5, 5, 1798713618386690000, 1798713618386690000, 0, 0, 0, NULL, NULL, NULL, NULL, NULL, NULL, '[["urgent"],{}]', NULL, NULL, NULL);
INSERT INTO public.seawall_jobs VALUES ('workflow:order:old version', 'workflow:order', '1:2b11fa4134b6', 'ready', 0, 0, 1798713618407160000, 1798713618407160000, 0, 0, 0, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL);
INSERT INTO public.seawall_jobs VALUES ('663eba646c84b5841395e6c9691', 'mail', 'send', 'expired', 0, 0, 1798713618485312000, 1798713618385312000, 0, 0, 0, NULL, 1798713618585312000, 1798713618711051000, NULL, NULL, NULL, '[["expired"],{}]', NULL, NULL, NULL);
INSERT INTO public.seawall_jobs VALUES ('663eba646bed957e289457a5c5f', 'mail', 'send', 'running', 0, 0, 1798713618382665000, 1798713618382665000, 1, 1, 0, 1798713633715304000, NULL, NULL, 'host:16053:af4edc', NULL, NULL, '[["running","hang"],{}]', NULL, NULL, NULL);
INSERT INTO public.seawall_jobs VALUES ('663eba64630e6547ffb3e9f3b64', 'mail', 'send', 'succeeded', 0, 0, 1798713618380479000, 1798713618380479000, 1, 1, 0, 1798713633715304000, NULL, 1798713618742582000, 'host:16053:af4edc', 'taken', NULL, '[["succeeded"],{"note":"it''s é🌊 \"quoted\" \\ :name {braces}\n"}]', '{"by":"succeeded","text":"it''s é🌊 \"quoted\" \\ :name {braces}\n"}', NULL, NULL);
INSERT INTO public.seawall_jobs VALUES ('663eba646ba95fdaefa527bd838', 'mail', 'send', 'dead', 0, 0, 1798713618381936000, 1798713618381936000, 1, 1, 0, 1798713633715304000, NULL, 1798713618742957000, 'host:16053:af4edc', NULL, NULL, '[["dead","refuse"],{}]', NULL, 'seawall.PermanentError: it''s é🌊 "quoted" \ :name {braces}', 'Traceback (most recent call last):
  File "seawall/work/queues/attempt.py", line 111, in _call
    result = self.task.fn(*args, **kwargs)
             ^^^^^^^^^^^^^^^^^^^^^^^^^^^^^
  File "tests/stores/released/application.py", line 67, in job
    return self._act(name, seawall.current_job().id, trouble)
           ^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^
  File "tests/stores/released/application.py", line 84, in _act
    raise seawall.PermanentError(TEXT)
seawall.PermanentError: it''s é🌊 "quoted" \ :name {braces}

');
INSERT INTO public.seawall_jobs VALUES ('663eba646bd73358a289bcf5c86', 'mail', 'send', 'delayed', 0, 0, 1798714218742957000, 1798713618382325000, 1, 1, 0, 1798713633715304000, NULL, NULL, 'host:16053:af4edc', NULL, NULL, '[["to be retried","time out"],{}]', NULL, 'TimeoutError: it''s é🌊 "quoted" \ :name {braces}', 'Traceback (most recent call last):
  File "seawall/work/queues/attempt.py", line 111, in _call
    result = self.task.fn(*args, **kwargs)
             ^^^^^^^^^^^^^^^^^^^^^^^^^^^^^
  File "tests/stores/released/application.py", line 67, in job
    return self._act(name, seawall.current_job().id, trouble)
           ^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^
  File "tests/stores/released/application.py", line 86, in _act
    raise TimeoutError(TEXT)
TimeoutError: it''s é🌊 "quoted" \ :name {braces}

');
INSERT INTO public.seawall_jobs VALUES ('workflow:order:in a group', 'workflow:order', '2:6e86fcd0262a', 'running', -1, 0, 1798713618404742000, 1798713618404742000, 1, 1, 0, 1798713633759523000, NULL, NULL, 'host:16053:af4edc', NULL, NULL, NULL, NULL, NULL, NULL);
INSERT INTO public.seawall_jobs VALUES ('workflow:order:completed', 'workflow:order', '2:6e86fcd0262a', 'succeeded', -1, 0, 1798713618402916000, 1798713618402916000, 1, 1, 0, 1798713633775442000, NULL, 1798713618775442000, NULL, NULL, NULL, NULL, NULL, NULL, NULL);
INSERT INTO public.seawall_jobs VALUES ('workflow:order:compensated', 'workflow:order', '2:6e86fcd0262a', 'succeeded', -1, 0, 1798713618404538000, 1798713618404538000, 1, 1, 0, 1798713633776614000, NULL, 1798713618776614000, NULL, NULL, NULL, NULL, NULL, NULL, NULL);
INSERT INTO public.seawall_jobs VALUES ('workflow:order:alternative', 'workflow:order', '2:6e86fcd0262a', 'succeeded', -1, 0, 1798713618404244000, 1798713618404244000, 1, 1, 0, 1798713633777320000, NULL, 1798713618777320000, NULL, NULL, NULL, NULL, NULL, NULL, NULL);
INSERT INTO public.seawall_jobs VALUES ('workflow:order:in a step', 'workflow:order', '2:6e86fcd0262a', 'running', -1, 0, 1798713618404923000, 1798713618404923000, 1, 1, 0, 1798713633765838000, NULL, NULL, 'host:16053:af4edc', NULL, NULL, NULL, NULL, NULL, NULL);
INSERT INTO public.seawall_jobs VALUES ('workflow:order:to be retried', 'workflow:order', '2:6e86fcd0262a', 'delayed', -1, 0, 1798714218766394940, 1798713618405093000, 1, 1, 0, 1798713633768067000, NULL, NULL, 'host:16053:af4edc', NULL, NULL, NULL, NULL, NULL, NULL);
INSERT INTO public.seawall_jobs VALUES ('663eba646bfe10c9f5723aafbe8', 'mail', 'send', 'running', 0, 0, 1798713618382935000, 1798713618382935000, 1, 1, 1, 1798713633715304000, NULL, NULL, 'host:16053:af4edc', NULL, NULL, '[["asked to stop","hang"],{}]', NULL, NULL, NULL);
INSERT INTO public.seawall_jobs VALUES ('workflow:order:waiting', 'workflow:order', '2:6e86fcd0262a', 'delayed', -1, 0, 4952313618759674650, 1798713618405611000, 1, 1, 0, 1798713633760688000, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL);
INSERT INTO public.seawall_jobs VALUES ('workflow:order:in the pivot', 'workflow:order', '2:6e86fcd0262a', 'running', -1, 0, 1798713618405259000, 1798713618405259000, 1, 1, 0, 1798713633768067000, NULL, NULL, 'host:16053:af4edc', NULL, NULL, NULL, NULL, NULL, NULL);
INSERT INTO public.seawall_jobs VALUES ('workflow:order:past the pivot', 'workflow:order', '2:6e86fcd0262a', 'running', -1, 0, 1798713618405439000, 1798713618405439000, 1, 1, 0, 1798713633770811000, NULL, NULL, 'host:16053:af4edc', NULL, NULL, NULL, NULL, NULL, NULL);
INSERT INTO public.seawall_jobs VALUES ('workflow:order:in an undo', 'workflow:order', '2:6e86fcd0262a', 'running', -1, 0, 1798713618405775000, 1798713618405775000, 1, 1, 0, 1798713633770811000, NULL, NULL, 'host:16053:af4edc', NULL, NULL, NULL, NULL, NULL, NULL);
INSERT INTO public.seawall_jobs VALUES ('workflow:order:pivot in doubt', 'workflow:order', '2:6e86fcd0262a', 'dead', -1, 0, 1798713618406487000, 1798713618406487000, 1, 1, 0, 1798713633775442000, NULL, 1798713618775442000, NULL, NULL, NULL, NULL, NULL, NULL, NULL);
INSERT INTO public.seawall_jobs VALUES ('workflow:order:undo gave up', 'workflow:order', '2:6e86fcd0262a', 'dead', -1, 0, 1798713618406141000, 1798713618406141000, 1, 1, 0, 1798713633776614000, NULL, 1798713618776614000, NULL, NULL, NULL, NULL, NULL, NULL, NULL);
INSERT INTO public.seawall_jobs VALUES ('workflow:order:stuck past the pivot', 'workflow:order', '2:6e86fcd0262a', 'dead', -1, 0, 1798713618406676000, 1798713618406676000, 1, 1, 0, 1798713633776614000, NULL, 1798713618776614000, NULL, NULL, NULL, NULL, NULL, NULL, NULL);
INSERT INTO public.seawall_jobs VALUES ('workflow:order:pending', 'workflow:order', '2:6e86fcd0262a', 'ready', 0, 0, 1798713619930923000, 1798713619930923000, 0, 0, 0, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL);


INSERT INTO public.seawall_journal VALUES ('workflow:order:completed', 0, 1798713618402916000, '[["run","started",null,"web",{"input":{"note":"it''s \u00e9\ud83c\udf0a \"quoted\" \\ :name {braces}\n"},"nonce":"1d21fa6589ae3f35515b1af1405f5bf0","grace":15000000000}]]');
INSERT INTO public.seawall_journal VALUES ('workflow:order:alternative', 0, 1798713618404244000, '[["run","started",null,"web",{"input":{"pack":"refuse"},"nonce":"b597b68dadadd2d2ee0440da4c9820d3","grace":15000000000}]]');
INSERT INTO public.seawall_journal VALUES ('workflow:order:compensated', 0, 1798713618404538000, '[["run","started",null,"web",{"input":{"pack":"refuse","pack_later":"refuse"},"nonce":"d84f862bea68dd15447ae06938f7ac8d","grace":15000000000}]]');
INSERT INTO public.seawall_journal VALUES ('workflow:order:in a group', 0, 1798713618404742000, '[["run","started",null,"web",{"input":{"screen":"hang"},"nonce":"d7e84b3d2f9327f5c9940522728dca2f","grace":15000000000}]]');
INSERT INTO public.seawall_journal VALUES ('workflow:order:in a step', 0, 1798713618404923000, '[["run","started",null,"web",{"input":{"pack":"hang"},"nonce":"4ed96b4d02258a25d1ad82aa80e4ef6a","grace":15000000000}]]');
INSERT INTO public.seawall_journal VALUES ('workflow:order:to be retried', 0, 1798713618405093000, '[["run","started",null,"web",{"input":{"pack":"time out"},"nonce":"7e2a0fb69c0af6e6581539d4d069d7d5","grace":15000000000}]]');
INSERT INTO public.seawall_journal VALUES ('workflow:order:in the pivot', 0, 1798713618405259000, '[["run","started",null,"web",{"input":{"charge":"hang"},"nonce":"cd3a3fd2be4a0ef41cd676763b879c5c","grace":15000000000}]]');
INSERT INTO public.seawall_journal VALUES ('workflow:order:past the pivot', 0, 1798713618405439000, '[["run","started",null,"web",{"input":{"ship":"hang"},"nonce":"8b112a3730258803a7d58872f5ef3ec4","grace":15000000000}]]');
INSERT INTO public.seawall_journal VALUES ('workflow:order:waiting', 0, 1798713618405611000, '[["run","started",null,"web",{"input":{"review":null},"nonce":"454998b33d0f89c32d9390c1974a0da4","grace":15000000000}]]');
INSERT INTO public.seawall_journal VALUES ('workflow:order:in an undo', 0, 1798713618405775000, '[["run","started",null,"web",{"input":{"pack":"refuse","pack_later":"refuse","unreserve":"hang"},"nonce":"62eaabc1450f2d0cc02baf7f633d9edb","grace":15000000000}]]');
INSERT INTO public.seawall_journal VALUES ('workflow:order:undo gave up', 0, 1798713618406141000, '[["run","started",null,"web",{"input":{"pack":"refuse","pack_later":"refuse","unreserve":"refuse"},"nonce":"0e7549a61a7a13086ce56e9f953e0993","grace":15000000000}]]');
INSERT INTO public.seawall_journal VALUES ('workflow:order:pivot in doubt', 0, 1798713618406487000, '[["run","started",null,"web",{"input":{"charge":"time out"},"nonce":"d9c08653cb376ee4c002673562345eaf","grace":15000000000}]]');
INSERT INTO public.seawall_journal VALUES ('workflow:order:stuck past the pivot', 0, 1798713618406676000, '[["run","started",null,"web",{"input":{"ship":"refuse"},"nonce":"d811b3774de1f50515b36bc33b915e4a","grace":15000000000}]]');
INSERT INTO public.seawall_journal VALUES ('workflow:order:old version', 0, 1798713618407160000, '[["run","started",null,null,{"input":{},"nonce":"e5738e7581da69231309ccc833a12f69","grace":15000000000}]]');
INSERT INTO public.seawall_journal VALUES ('workflow:order:completed', 1, 1798713618744410210, '[["step","started","reserve","host:16053:af4edc",{"attempt":1,"due":1798800018744410210}],["step","started","screen","host:16053:af4edc",{"attempt":1,"due":1798800018744410210}]]');
INSERT INTO public.seawall_journal VALUES ('workflow:order:alternative', 1, 1798713618744479300, '[["step","started","reserve","host:16053:af4edc",{"attempt":1,"due":1798800018744479300}],["step","started","screen","host:16053:af4edc",{"attempt":1,"due":1798800018744479300}]]');
INSERT INTO public.seawall_journal VALUES ('workflow:order:compensated', 1, 1798713618744502780, '[["step","started","reserve","host:16053:af4edc",{"attempt":1,"due":1798800018744502780}],["step","started","screen","host:16053:af4edc",{"attempt":1,"due":1798800018744502780}]]');
INSERT INTO public.seawall_journal VALUES ('workflow:order:in a group', 1, 1798713618744523860, '[["step","started","reserve","host:16053:af4edc",{"attempt":1,"due":1798800018744523860}],["step","started","screen","host:16053:af4edc",{"attempt":1,"due":1798800018744523860}]]');
INSERT INTO public.seawall_journal VALUES ('workflow:order:in a step', 1, 1798713618744547060, '[["step","started","reserve","host:16053:af4edc",{"attempt":1,"due":1798800018744547060}],["step","started","screen","host:16053:af4edc",{"attempt":1,"due":1798800018744547060}]]');
INSERT INTO public.seawall_journal VALUES ('workflow:order:to be retried', 1, 1798713618744569320, '[["step","started","reserve","host:16053:af4edc",{"attempt":1,"due":1798800018744569320}],["step","started","screen","host:16053:af4edc",{"attempt":1,"due":1798800018744569320}]]');
INSERT INTO public.seawall_journal VALUES ('workflow:order:in the pivot', 1, 1798713618744585010, '[["step","started","reserve","host:16053:af4edc",{"attempt":1,"due":1798800018744585010}],["step","started","screen","host:16053:af4edc",{"attempt":1,"due":1798800018744585010}]]');
INSERT INTO public.seawall_journal VALUES ('workflow:order:past the pivot', 1, 1798713618744600950, '[["step","started","reserve","host:16053:af4edc",{"attempt":1,"due":1798800018744600950}],["step","started","screen","host:16053:af4edc",{"attempt":1,"due":1798800018744600950}]]');
INSERT INTO public.seawall_journal VALUES ('workflow:order:waiting', 1, 1798713618744619800, '[["step","started","reserve","host:16053:af4edc",{"attempt":1,"due":1798800018744619800}],["step","started","screen","host:16053:af4edc",{"attempt":1,"due":1798800018744619800}]]');
INSERT INTO public.seawall_journal VALUES ('workflow:order:in an undo', 1, 1798713618744633410, '[["step","started","reserve","host:16053:af4edc",{"attempt":1,"due":1798800018744633410}],["step","started","screen","host:16053:af4edc",{"attempt":1,"due":1798800018744633410}]]');
INSERT INTO public.seawall_journal VALUES ('workflow:order:undo gave up', 1, 1798713618744646340, '[["step","started","reserve","host:16053:af4edc",{"attempt":1,"due":1798800018744646340}],["step","started","screen","host:16053:af4edc",{"attempt":1,"due":1798800018744646340}]]');
INSERT INTO public.seawall_journal VALUES ('workflow:order:pivot in doubt', 1, 1798713618744658730, '[["step","started","reserve","host:16053:af4edc",{"attempt":1,"due":1798800018744658730}],["step","started","screen","host:16053:af4edc",{"attempt":1,"due":1798800018744658730}]]');
INSERT INTO public.seawall_journal VALUES ('workflow:order:stuck past the pivot', 1, 1798713618744673380, '[["step","started","reserve","host:16053:af4edc",{"attempt":1,"due":1798800018744673380}],["step","started","screen","host:16053:af4edc",{"attempt":1,"due":1798800018744673380}]]');
INSERT INTO public.seawall_journal VALUES ('workflow:order:completed', 3, 1798713618755559000, '[["step","succeeded","reserve","host:16053:af4edc",{"result":{"by":"completed reserve","text":"it''s \u00e9\ud83c\udf0a \"quoted\" \\ :name {braces}\n"}}],["step","succeeded","screen","host:16053:af4edc",{"result":{"by":"completed screen","text":"it''s \u00e9\ud83c\udf0a \"quoted\" \\ :name {braces}\n"}}],["condition","started","review","host:16053:af4edc",{"attempt":1,"due":1798800018755559000}]]');
INSERT INTO public.seawall_journal VALUES ('workflow:order:to be retried', 3, 1798713618755620370, '[["step","succeeded","reserve","host:16053:af4edc",{"result":{"by":"to be retried reserve","text":"it''s \u00e9\ud83c\udf0a \"quoted\" \\ :name {braces}\n"}}],["step","succeeded","screen","host:16053:af4edc",{"result":{"by":"to be retried screen","text":"it''s \u00e9\ud83c\udf0a \"quoted\" \\ :name {braces}\n"}}],["condition","started","review","host:16053:af4edc",{"attempt":1,"due":1798800018755620370}]]');
INSERT INTO public.seawall_journal VALUES ('workflow:order:alternative', 3, 1798713618755642180, '[["step","succeeded","screen","host:16053:af4edc",{"result":{"by":"alternative screen","text":"it''s \u00e9\ud83c\udf0a \"quoted\" \\ :name {braces}\n"}}],["step","succeeded","reserve","host:16053:af4edc",{"result":{"by":"alternative reserve","text":"it''s \u00e9\ud83c\udf0a \"quoted\" \\ :name {braces}\n"}}],["condition","started","review","host:16053:af4edc",{"attempt":1,"due":1798800018755642180}]]');
INSERT INTO public.seawall_journal VALUES ('workflow:order:in the pivot', 8, 1798713618766321490, '[["step","succeeded","pack","host:16053:af4edc",{"result":{"by":"in the pivot pack","text":"it''s \u00e9\ud83c\udf0a \"quoted\" \\ :name {braces}\n"}}],["step","started","charge","host:16053:af4edc",{"attempt":1,"due":1798800018766321490,"pivot":true}]]');
INSERT INTO public.seawall_journal VALUES ('workflow:order:in the pivot', 3, 1798713618755661840, '[["step","succeeded","reserve","host:16053:af4edc",{"result":{"by":"in the pivot reserve","text":"it''s \u00e9\ud83c\udf0a \"quoted\" \\ :name {braces}\n"}}],["step","succeeded","screen","host:16053:af4edc",{"result":{"by":"in the pivot screen","text":"it''s \u00e9\ud83c\udf0a \"quoted\" \\ :name {braces}\n"}}],["condition","started","review","host:16053:af4edc",{"attempt":1,"due":1798800018755661840}]]');
INSERT INTO public.seawall_journal VALUES ('workflow:order:undo gave up', 3, 1798713618755683070, '[["step","succeeded","reserve","host:16053:af4edc",{"result":{"by":"undo gave up reserve","text":"it''s \u00e9\ud83c\udf0a \"quoted\" \\ :name {braces}\n"}}]]');
INSERT INTO public.seawall_journal VALUES ('workflow:order:past the pivot', 3, 1798713618755698800, '[["step","succeeded","reserve","host:16053:af4edc",{"result":{"by":"past the pivot reserve","text":"it''s \u00e9\ud83c\udf0a \"quoted\" \\ :name {braces}\n"}}],["step","succeeded","screen","host:16053:af4edc",{"result":{"by":"past the pivot screen","text":"it''s \u00e9\ud83c\udf0a \"quoted\" \\ :name {braces}\n"}}],["condition","started","review","host:16053:af4edc",{"attempt":1,"due":1798800018755698800}]]');
INSERT INTO public.seawall_journal VALUES ('workflow:order:waiting', 3, 1798713618755717300, '[["step","succeeded","reserve","host:16053:af4edc",{"result":{"by":"waiting reserve","text":"it''s \u00e9\ud83c\udf0a \"quoted\" \\ :name {braces}\n"}}],["step","succeeded","screen","host:16053:af4edc",{"result":{"by":"waiting screen","text":"it''s \u00e9\ud83c\udf0a \"quoted\" \\ :name {braces}\n"}}],["condition","started","review","host:16053:af4edc",{"attempt":1,"due":1798800018755717300}]]');
INSERT INTO public.seawall_journal VALUES ('workflow:order:in an undo', 3, 1798713618755734490, '[["step","succeeded","reserve","host:16053:af4edc",{"result":{"by":"in an undo reserve","text":"it''s \u00e9\ud83c\udf0a \"quoted\" \\ :name {braces}\n"}}],["step","succeeded","screen","host:16053:af4edc",{"result":{"by":"in an undo screen","text":"it''s \u00e9\ud83c\udf0a \"quoted\" \\ :name {braces}\n"}}],["condition","started","review","host:16053:af4edc",{"attempt":1,"due":1798800018755734490}]]');
INSERT INTO public.seawall_journal VALUES ('workflow:order:compensated', 3, 1798713618758315130, '[["step","succeeded","reserve","host:16053:af4edc",{"result":{"by":"compensated reserve","text":"it''s \u00e9\ud83c\udf0a \"quoted\" \\ :name {braces}\n"}}],["step","succeeded","screen","host:16053:af4edc",{"result":{"by":"compensated screen","text":"it''s \u00e9\ud83c\udf0a \"quoted\" \\ :name {braces}\n"}}],["condition","started","review","host:16053:af4edc",{"attempt":1,"due":1798800018758315130}]]');
INSERT INTO public.seawall_journal VALUES ('workflow:order:undo gave up', 4, 1798713618758360460, '[["step","succeeded","screen","host:16053:af4edc",{"result":{"by":"undo gave up screen","text":"it''s \u00e9\ud83c\udf0a \"quoted\" \\ :name {braces}\n"}}],["condition","started","review","host:16053:af4edc",{"attempt":1,"due":1798800018758360460}]]');
INSERT INTO public.seawall_journal VALUES ('workflow:order:pivot in doubt', 3, 1798713618758377330, '[["step","succeeded","screen","host:16053:af4edc",{"result":{"by":"pivot in doubt screen","text":"it''s \u00e9\ud83c\udf0a \"quoted\" \\ :name {braces}\n"}}],["step","succeeded","reserve","host:16053:af4edc",{"result":{"by":"pivot in doubt reserve","text":"it''s \u00e9\ud83c\udf0a \"quoted\" \\ :name {braces}\n"}}],["condition","started","review","host:16053:af4edc",{"attempt":1,"due":1798800018758377330}]]');
INSERT INTO public.seawall_journal VALUES ('workflow:order:stuck past the pivot', 3, 1798713618758395640, '[["step","succeeded","reserve","host:16053:af4edc",{"result":{"by":"stuck past the pivot reserve","text":"it''s \u00e9\ud83c\udf0a \"quoted\" \\ :name {braces}\n"}}],["step","succeeded","screen","host:16053:af4edc",{"result":{"by":"stuck past the pivot screen","text":"it''s \u00e9\ud83c\udf0a \"quoted\" \\ :name {braces}\n"}}],["condition","started","review","host:16053:af4edc",{"attempt":1,"due":1798800018758395640}]]');
INSERT INTO public.seawall_journal VALUES ('workflow:order:in a group', 3, 1798713618758412920, '[["step","succeeded","reserve","host:16053:af4edc",{"result":{"by":"in a group reserve","text":"it''s \u00e9\ud83c\udf0a \"quoted\" \\ :name {braces}\n"}}]]');
INSERT INTO public.seawall_journal VALUES ('workflow:order:in a step', 3, 1798713618758426210, '[["step","succeeded","reserve","host:16053:af4edc",{"result":{"by":"in a step reserve","text":"it''s \u00e9\ud83c\udf0a \"quoted\" \\ :name {braces}\n"}}],["step","succeeded","screen","host:16053:af4edc",{"result":{"by":"in a step screen","text":"it''s \u00e9\ud83c\udf0a \"quoted\" \\ :name {braces}\n"}}],["condition","started","review","host:16053:af4edc",{"attempt":1,"due":1798800018758426210}]]');
INSERT INTO public.seawall_journal VALUES ('workflow:order:completed', 6, 1798713618759570710, '[["condition","succeeded","review","host:16053:af4edc",{"result":false}],["step","started","pack","host:16053:af4edc",{"attempt":1,"due":1798800018759570710}]]');
INSERT INTO public.seawall_journal VALUES ('workflow:order:to be retried', 6, 1798713618759606510, '[["condition","succeeded","review","host:16053:af4edc",{"result":false}],["step","started","pack","host:16053:af4edc",{"attempt":1,"due":1798800018759606510}]]');
INSERT INTO public.seawall_journal VALUES ('workflow:order:alternative', 6, 1798713618759625270, '[["condition","succeeded","review","host:16053:af4edc",{"result":false}],["step","started","pack","host:16053:af4edc",{"attempt":1,"due":1798800018759625270}]]');
INSERT INTO public.seawall_journal VALUES ('workflow:order:in the pivot', 6, 1798713618759642060, '[["condition","succeeded","review","host:16053:af4edc",{"result":false}],["step","started","pack","host:16053:af4edc",{"attempt":1,"due":1798800018759642060}]]');
INSERT INTO public.seawall_journal VALUES ('workflow:order:past the pivot', 6, 1798713618759658480, '[["condition","succeeded","review","host:16053:af4edc",{"result":false}],["step","started","pack","host:16053:af4edc",{"attempt":1,"due":1798800018759658480}]]');
INSERT INTO public.seawall_journal VALUES ('workflow:order:waiting', 6, 1798713618759674650, '[["condition","succeeded","review","host:16053:af4edc",{"result":true}],["approval","requested","review","host:16053:af4edc",{"approval":"clerk","until":null,"answered":false}]]');
INSERT INTO public.seawall_journal VALUES ('workflow:order:in an undo', 6, 1798713618759701670, '[["condition","succeeded","review","host:16053:af4edc",{"result":false}],["step","started","pack","host:16053:af4edc",{"attempt":1,"due":1798800018759701670}]]');
INSERT INTO public.seawall_journal VALUES ('workflow:order:undo gave up', 6, 1798713618760813590, '[["condition","succeeded","review","host:16053:af4edc",{"result":false}],["step","started","pack","host:16053:af4edc",{"attempt":1,"due":1798800018760813590}]]');
INSERT INTO public.seawall_journal VALUES ('workflow:order:pivot in doubt', 6, 1798713618760852390, '[["condition","succeeded","review","host:16053:af4edc",{"result":false}],["step","started","pack","host:16053:af4edc",{"attempt":1,"due":1798800018760852390}]]');
INSERT INTO public.seawall_journal VALUES ('workflow:order:compensated', 6, 1798713618760871170, '[["condition","succeeded","review","host:16053:af4edc",{"result":false}],["step","started","pack","host:16053:af4edc",{"attempt":1,"due":1798800018760871170}]]');
INSERT INTO public.seawall_journal VALUES ('workflow:order:stuck past the pivot', 6, 1798713618760899180, '[["condition","succeeded","review","host:16053:af4edc",{"result":false}],["step","started","pack","host:16053:af4edc",{"attempt":1,"due":1798800018760899180}]]');
INSERT INTO public.seawall_journal VALUES ('workflow:order:in a step', 6, 1798713618760915880, '[["condition","succeeded","review","host:16053:af4edc",{"result":false}],["step","started","pack","host:16053:af4edc",{"attempt":1,"due":1798800018760915880}]]');
INSERT INTO public.seawall_journal VALUES ('workflow:order:completed', 8, 1798713618766266830, '[["step","succeeded","pack","host:16053:af4edc",{"result":{"by":"completed pack","text":"it''s \u00e9\ud83c\udf0a \"quoted\" \\ :name {braces}\n"}}],["step","started","charge","host:16053:af4edc",{"attempt":1,"due":1798800018766266830,"pivot":true}]]');
INSERT INTO public.seawall_journal VALUES ('workflow:order:past the pivot', 8, 1798713618766343620, '[["step","succeeded","pack","host:16053:af4edc",{"result":{"by":"past the pivot pack","text":"it''s \u00e9\ud83c\udf0a \"quoted\" \\ :name {braces}\n"}}],["step","started","charge","host:16053:af4edc",{"attempt":1,"due":1798800018766343620,"pivot":true}]]');
INSERT INTO public.seawall_journal VALUES ('workflow:order:alternative', 8, 1798713618766362660, '[["step","failed","pack","host:16053:af4edc",{"error":"seawall.PermanentError: it''s \u00e9\ud83c\udf0a \"quoted\" \\ :name {braces}","traceback":"Traceback (most recent call last):\n  File \"seawall/work/workflow/agent.py\", line 69, in run\n    result = self.action.fn(self.context)\n             ^^^^^^^^^^^^^^^^^^^^^^^^^^^^\n  File \"tests/stores/released/application.py\", line 73, in step\n    return self._act(f\"{ctx.run_id} {name}\", ctx.key, ctx.input.get(name))\n           ^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^\n  File \"tests/stores/released/application.py\", line 84, in _act\n    raise seawall.PermanentError(TEXT)\nseawall.PermanentError: it''s \u00e9\ud83c\udf0a \"quoted\" \\ :name {braces}\n\n","doubt":false}],["step","gave_up","pack","host:16053:af4edc",{}],["step","started","pack_later","host:16053:af4edc",{"attempt":1,"due":1798800018766362660}]]');
INSERT INTO public.seawall_journal VALUES ('workflow:order:to be retried', 8, 1798713618766394940, '[["step","failed","pack","host:16053:af4edc",{"error":"TimeoutError: it''s \u00e9\ud83c\udf0a \"quoted\" \\ :name {braces}","traceback":"Traceback (most recent call last):\n  File \"seawall/work/workflow/agent.py\", line 69, in run\n    result = self.action.fn(self.context)\n             ^^^^^^^^^^^^^^^^^^^^^^^^^^^^\n  File \"tests/stores/released/application.py\", line 73, in step\n    return self._act(f\"{ctx.run_id} {name}\", ctx.key, ctx.input.get(name))\n           ^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^\n  File \"tests/stores/released/application.py\", line 86, in _act\n    raise TimeoutError(TEXT)\nTimeoutError: it''s \u00e9\ud83c\udf0a \"quoted\" \\ :name {braces}\n\n","doubt":true}],["step","retrying","pack","host:16053:af4edc",{"until":1798714218766394940}]]');
INSERT INTO public.seawall_journal VALUES ('workflow:order:in an undo', 8, 1798713618766434320, '[["step","failed","pack","host:16053:af4edc",{"error":"seawall.PermanentError: it''s \u00e9\ud83c\udf0a \"quoted\" \\ :name {braces}","traceback":"Traceback (most recent call last):\n  File \"seawall/work/workflow/agent.py\", line 69, in run\n    result = self.action.fn(self.context)\n             ^^^^^^^^^^^^^^^^^^^^^^^^^^^^\n  File \"tests/stores/released/application.py\", line 73, in step\n    return self._act(f\"{ctx.run_id} {name}\", ctx.key, ctx.input.get(name))\n           ^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^\n  File \"tests/stores/released/application.py\", line 84, in _act\n    raise seawall.PermanentError(TEXT)\nseawall.PermanentError: it''s \u00e9\ud83c\udf0a \"quoted\" \\ :name {braces}\n\n","doubt":false}],["step","gave_up","pack","host:16053:af4edc",{}],["step","started","pack_later","host:16053:af4edc",{"attempt":1,"due":1798800018766434320}]]');
INSERT INTO public.seawall_journal VALUES ('workflow:order:pivot in doubt', 8, 1798713618768296940, '[["step","succeeded","pack","host:16053:af4edc",{"result":{"by":"pivot in doubt pack","text":"it''s \u00e9\ud83c\udf0a \"quoted\" \\ :name {braces}\n"}}],["step","started","charge","host:16053:af4edc",{"attempt":1,"due":1798800018768296940,"pivot":true}]]');
INSERT INTO public.seawall_journal VALUES ('workflow:order:stuck past the pivot', 8, 1798713618768333550, '[["step","succeeded","pack","host:16053:af4edc",{"result":{"by":"stuck past the pivot pack","text":"it''s \u00e9\ud83c\udf0a \"quoted\" \\ :name {braces}\n"}}],["step","started","charge","host:16053:af4edc",{"attempt":1,"due":1798800018768333550,"pivot":true}]]');
INSERT INTO public.seawall_journal VALUES ('workflow:order:undo gave up', 8, 1798713618768354720, '[["step","failed","pack","host:16053:af4edc",{"error":"seawall.PermanentError: it''s \u00e9\ud83c\udf0a \"quoted\" \\ :name {braces}","traceback":"Traceback (most recent call last):\n  File \"seawall/work/workflow/agent.py\", line 69, in run\n    result = self.action.fn(self.context)\n             ^^^^^^^^^^^^^^^^^^^^^^^^^^^^\n  File \"tests/stores/released/application.py\", line 73, in step\n    return self._act(f\"{ctx.run_id} {name}\", ctx.key, ctx.input.get(name))\n           ^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^\n  File \"tests/stores/released/application.py\", line 84, in _act\n    raise seawall.PermanentError(TEXT)\nseawall.PermanentError: it''s \u00e9\ud83c\udf0a \"quoted\" \\ :name {braces}\n\n","doubt":false}],["step","gave_up","pack","host:16053:af4edc",{}],["step","started","pack_later","host:16053:af4edc",{"attempt":1,"due":1798800018768354720}]]');
INSERT INTO public.seawall_journal VALUES ('workflow:order:compensated', 8, 1798713618768377160, '[["step","failed","pack","host:16053:af4edc",{"error":"seawall.PermanentError: it''s \u00e9\ud83c\udf0a \"quoted\" \\ :name {braces}","traceback":"Traceback (most recent call last):\n  File \"seawall/work/workflow/agent.py\", line 69, in run\n    result = self.action.fn(self.context)\n             ^^^^^^^^^^^^^^^^^^^^^^^^^^^^\n  File \"tests/stores/released/application.py\", line 73, in step\n    return self._act(f\"{ctx.run_id} {name}\", ctx.key, ctx.input.get(name))\n           ^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^\n  File \"tests/stores/released/application.py\", line 84, in _act\n    raise seawall.PermanentError(TEXT)\nseawall.PermanentError: it''s \u00e9\ud83c\udf0a \"quoted\" \\ :name {braces}\n\n","doubt":false}],["step","gave_up","pack","host:16053:af4edc",{}],["step","started","pack_later","host:16053:af4edc",{"attempt":1,"due":1798800018768377160}]]');
INSERT INTO public.seawall_journal VALUES ('workflow:order:past the pivot', 10, 1798713618769873190, '[["step","succeeded","charge","host:16053:af4edc",{"result":{"by":"past the pivot charge","text":"it''s \u00e9\ud83c\udf0a \"quoted\" \\ :name {braces}\n"}}],["step","started","ship","host:16053:af4edc",{"attempt":1,"due":1798800018769873190}]]');
INSERT INTO public.seawall_journal VALUES ('workflow:order:alternative', 11, 1798713618769908200, '[["step","succeeded","pack_later","host:16053:af4edc",{"result":{"by":"alternative pack_later","text":"it''s \u00e9\ud83c\udf0a \"quoted\" \\ :name {braces}\n"}}],["step","started","charge","host:16053:af4edc",{"attempt":1,"due":1798800018769908200,"pivot":true}]]');
INSERT INTO public.seawall_journal VALUES ('workflow:order:completed', 10, 1798713618769928470, '[["step","succeeded","charge","host:16053:af4edc",{"result":{"by":"completed charge","text":"it''s \u00e9\ud83c\udf0a \"quoted\" \\ :name {braces}\n"}}],["step","started","ship","host:16053:af4edc",{"attempt":1,"due":1798800018769928470}]]');
INSERT INTO public.seawall_journal VALUES ('workflow:order:alternative', 13, 1798713618772810210, '[["step","succeeded","charge","host:16053:af4edc",{"result":{"by":"alternative charge","text":"it''s \u00e9\ud83c\udf0a \"quoted\" \\ :name {braces}\n"}}],["step","started","ship","host:16053:af4edc",{"attempt":1,"due":1798800018772810210}]]');
INSERT INTO public.seawall_journal VALUES ('workflow:order:completed', 12, 1798713618772842020, '[["step","succeeded","ship","host:16053:af4edc",{"result":{"by":"completed ship","text":"it''s \u00e9\ud83c\udf0a \"quoted\" \\ :name {braces}\n"}}],["run","completed",null,"host:16053:af4edc",{}]]');
INSERT INTO public.seawall_journal VALUES ('workflow:order:in an undo', 11, 1798713618769948660, '[["step","failed","pack_later","host:16053:af4edc",{"error":"seawall.PermanentError: it''s \u00e9\ud83c\udf0a \"quoted\" \\ :name {braces}","traceback":"Traceback (most recent call last):\n  File \"seawall/work/workflow/agent.py\", line 69, in run\n    result = self.action.fn(self.context)\n             ^^^^^^^^^^^^^^^^^^^^^^^^^^^^\n  File \"tests/stores/released/application.py\", line 73, in step\n    return self._act(f\"{ctx.run_id} {name}\", ctx.key, ctx.input.get(name))\n           ^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^\n  File \"tests/stores/released/application.py\", line 84, in _act\n    raise seawall.PermanentError(TEXT)\nseawall.PermanentError: it''s \u00e9\ud83c\udf0a \"quoted\" \\ :name {braces}\n\n","doubt":false}],["step","gave_up","pack_later","host:16053:af4edc",{}],["run","compensating",null,"host:16053:af4edc",{"cause":"step ''pack'' failed: seawall.PermanentError: it''s \u00e9\ud83c\udf0a \"quoted\" \\ :name {braces}; step ''pack_later'' failed: seawall.PermanentError: it''s \u00e9\ud83c\udf0a \"quoted\" \\ :name {braces}"}],["undo","started","reserve","host:16053:af4edc",{"attempt":1,"due":1798800018769948660}]]');
INSERT INTO public.seawall_journal VALUES ('workflow:order:stuck past the pivot', 10, 1798713618771571760, '[["step","succeeded","charge","host:16053:af4edc",{"result":{"by":"stuck past the pivot charge","text":"it''s \u00e9\ud83c\udf0a \"quoted\" \\ :name {braces}\n"}}],["step","started","ship","host:16053:af4edc",{"attempt":1,"due":1798800018771571760}]]');
INSERT INTO public.seawall_journal VALUES ('workflow:order:compensated', 11, 1798713618771607300, '[["step","failed","pack_later","host:16053:af4edc",{"error":"seawall.PermanentError: it''s \u00e9\ud83c\udf0a \"quoted\" \\ :name {braces}","traceback":"Traceback (most recent call last):\n  File \"seawall/work/workflow/agent.py\", line 69, in run\n    result = self.action.fn(self.context)\n             ^^^^^^^^^^^^^^^^^^^^^^^^^^^^\n  File \"tests/stores/released/application.py\", line 73, in step\n    return self._act(f\"{ctx.run_id} {name}\", ctx.key, ctx.input.get(name))\n           ^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^\n  File \"tests/stores/released/application.py\", line 84, in _act\n    raise seawall.PermanentError(TEXT)\nseawall.PermanentError: it''s \u00e9\ud83c\udf0a \"quoted\" \\ :name {braces}\n\n","doubt":false}],["step","gave_up","pack_later","host:16053:af4edc",{}],["run","compensating",null,"host:16053:af4edc",{"cause":"step ''pack'' failed: seawall.PermanentError: it''s \u00e9\ud83c\udf0a \"quoted\" \\ :name {braces}; step ''pack_later'' failed: seawall.PermanentError: it''s \u00e9\ud83c\udf0a \"quoted\" \\ :name {braces}"}],["undo","started","reserve","host:16053:af4edc",{"attempt":1,"due":1798800018771607300}]]');
INSERT INTO public.seawall_journal VALUES ('workflow:order:undo gave up', 11, 1798713618771650480, '[["step","failed","pack_later","host:16053:af4edc",{"error":"seawall.PermanentError: it''s \u00e9\ud83c\udf0a \"quoted\" \\ :name {braces}","traceback":"Traceback (most recent call last):\n  File \"seawall/work/workflow/agent.py\", line 69, in run\n    result = self.action.fn(self.context)\n             ^^^^^^^^^^^^^^^^^^^^^^^^^^^^\n  File \"tests/stores/released/application.py\", line 73, in step\n    return self._act(f\"{ctx.run_id} {name}\", ctx.key, ctx.input.get(name))\n           ^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^\n  File \"tests/stores/released/application.py\", line 84, in _act\n    raise seawall.PermanentError(TEXT)\nseawall.PermanentError: it''s \u00e9\ud83c\udf0a \"quoted\" \\ :name {braces}\n\n","doubt":false}],["step","gave_up","pack_later","host:16053:af4edc",{}],["run","compensating",null,"host:16053:af4edc",{"cause":"step ''pack'' failed: seawall.PermanentError: it''s \u00e9\ud83c\udf0a \"quoted\" \\ :name {braces}; step ''pack_later'' failed: seawall.PermanentError: it''s \u00e9\ud83c\udf0a \"quoted\" \\ :name {braces}"}],["undo","started","reserve","host:16053:af4edc",{"attempt":1,"due":1798800018771650480}]]');
INSERT INTO public.seawall_journal VALUES ('workflow:order:undo gave up', 15, 1798713618775547100, '[["undo","failed","reserve","host:16053:af4edc",{"error":"seawall.PermanentError: it''s \u00e9\ud83c\udf0a \"quoted\" \\ :name {braces}","traceback":"Traceback (most recent call last):\n  File \"seawall/work/workflow/agent.py\", line 69, in run\n    result = self.action.fn(self.context)\n             ^^^^^^^^^^^^^^^^^^^^^^^^^^^^\n  File \"tests/stores/released/application.py\", line 73, in step\n    return self._act(f\"{ctx.run_id} {name}\", ctx.key, ctx.input.get(name))\n           ^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^\n  File \"tests/stores/released/application.py\", line 84, in _act\n    raise seawall.PermanentError(TEXT)\nseawall.PermanentError: it''s \u00e9\ud83c\udf0a \"quoted\" \\ :name {braces}\n\n","doubt":false}],["undo","gave_up","reserve","host:16053:af4edc",{}],["run","needs_attention",null,"host:16053:af4edc",{"stuck":[["undo","reserve","reserve"]],"errors":["step ''pack'' failed: seawall.PermanentError: it''s \u00e9\ud83c\udf0a \"quoted\" \\ :name {braces}; step ''pack_later'' failed: seawall.PermanentError: it''s \u00e9\ud83c\udf0a \"quoted\" \\ :name {braces}","the undo of step ''reserve'' failed: seawall.PermanentError: it''s \u00e9\ud83c\udf0a \"quoted\" \\ :name {braces}"]}]]');
INSERT INTO public.seawall_journal VALUES ('workflow:order:stuck past the pivot', 12, 1798713618775586380, '[["step","failed","ship","host:16053:af4edc",{"error":"seawall.PermanentError: it''s \u00e9\ud83c\udf0a \"quoted\" \\ :name {braces}","traceback":"Traceback (most recent call last):\n  File \"seawall/work/workflow/agent.py\", line 69, in run\n    result = self.action.fn(self.context)\n             ^^^^^^^^^^^^^^^^^^^^^^^^^^^^\n  File \"tests/stores/released/application.py\", line 73, in step\n    return self._act(f\"{ctx.run_id} {name}\", ctx.key, ctx.input.get(name))\n           ^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^\n  File \"tests/stores/released/application.py\", line 84, in _act\n    raise seawall.PermanentError(TEXT)\nseawall.PermanentError: it''s \u00e9\ud83c\udf0a \"quoted\" \\ :name {braces}\n\n","doubt":false}],["step","gave_up","ship","host:16053:af4edc",{}],["run","needs_attention",null,"host:16053:af4edc",{"stuck":[["step","ship","ship"]],"errors":["step ''ship'' failed: seawall.PermanentError: it''s \u00e9\ud83c\udf0a \"quoted\" \\ :name {braces}"]}]]');
INSERT INTO public.seawall_journal VALUES ('workflow:order:compensated', 15, 1798713618775620170, '[["undo","succeeded","reserve","host:16053:af4edc",{}],["run","compensated",null,"host:16053:af4edc",{}]]');
INSERT INTO public.seawall_journal VALUES ('workflow:order:pivot in doubt', 10, 1798713618772876950, '[["step","failed","charge","host:16053:af4edc",{"error":"TimeoutError: it''s \u00e9\ud83c\udf0a \"quoted\" \\ :name {braces}","traceback":"Traceback (most recent call last):\n  File \"seawall/work/workflow/agent.py\", line 69, in run\n    result = self.action.fn(self.context)\n             ^^^^^^^^^^^^^^^^^^^^^^^^^^^^\n  File \"tests/stores/released/application.py\", line 73, in step\n    return self._act(f\"{ctx.run_id} {name}\", ctx.key, ctx.input.get(name))\n           ^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^\n  File \"tests/stores/released/application.py\", line 86, in _act\n    raise TimeoutError(TEXT)\nTimeoutError: it''s \u00e9\ud83c\udf0a \"quoted\" \\ :name {braces}\n\n","doubt":true}],["step","gave_up","charge","host:16053:af4edc",{}],["run","needs_attention",null,"host:16053:af4edc",{"stuck":[["step","charge","charge"]],"errors":["step ''charge'' failed: TimeoutError: it''s \u00e9\ud83c\udf0a \"quoted\" \\ :name {braces}; it is a pivot, and may have happened"]}]]');
INSERT INTO public.seawall_journal VALUES ('workflow:order:alternative', 15, 1798713618776597580, '[["step","succeeded","ship","host:16053:af4edc",{"result":{"by":"alternative ship","text":"it''s \u00e9\ud83c\udf0a \"quoted\" \\ :name {braces}\n"}}],["run","completed",null,"host:16053:af4edc",{}]]');
INSERT INTO public.seawall_journal VALUES ('workflow:order:pending', 0, 1798713619930923000, '[["run","started",null,null,{"input":{},"nonce":"4d919ab373ec93cca7f7ca315e4c9ab9","grace":15000000000}]]');


INSERT INTO public.seawall_leases VALUES ('resigned', 'host:16053', '2353b7f9fd306952af5c0a44', 2, 1798713618869865000, 0);
INSERT INTO public.seawall_leases VALUES ('lapsed', 'host:16053', 'be8bec13b016425532d61ace', 1, 1798713618881414000, 1798713633881414000);
INSERT INTO public.seawall_leases VALUES ('held', 'host:1', '2923b1968b381948d619586a', 1, 1798713618890400000, 1798800018890400000);
INSERT INTO public.seawall_leases VALUES ('seawall.supervisor', 'host:16053:af4edc', '516b89f2316d1dd4176b7c18', 1, 1798713618737411000, 1798713621537525000);


INSERT INTO public.seawall_plans VALUES ('order', '1:2b11fa4134b6', 1, '[{"options": [["all", null]], "group": null, "pivot": false, "conditional": false}]', 2592000000000000, 0);
INSERT INTO public.seawall_plans VALUES ('order', '2:6e86fcd0262a', 2, '[{"options": [["reserve", null]], "group": "checks", "pivot": false, "conditional": false}, {"options": [["screen", null]], "group": "checks", "pivot": false, "conditional": false}, {"options": [["review", "clerk"]], "group": null, "pivot": false, "conditional": true}, {"options": [["pack", null], ["pack_later", null]], "group": null, "pivot": false, "conditional": false}, {"options": [["charge", null]], "group": null, "pivot": true, "conditional": false}, {"options": [["ship", null]], "group": null, "pivot": false, "conditional": false}]', 2592000000000000, 1798713633723651000);


INSERT INTO public.seawall_queue_depths VALUES ('mail', 9, 1798713618382097000);


INSERT INTO public.seawall_queues VALUES ('paused', 1);
INSERT INTO public.seawall_queues VALUES ('mail', 0);
INSERT INTO public.seawall_queues VALUES ('workflow:order', 0);


INSERT INTO public.seawall_runs VALUES ('workflow:order:old version', 'order', '1:2b11fa4134b6', 'pending', 1, 'e5738e7581da6923', 1798713618407160000, 1798713618407160000, NULL, NULL, NULL);
INSERT INTO public.seawall_runs VALUES ('workflow:order:alternative', 'order', '2:6e86fcd0262a', 'completed', 17, '7bda6f08ec5ca002', 1798713618404244000, 1798713618776597580, NULL, NULL, NULL);
INSERT INTO public.seawall_runs VALUES ('workflow:order:in the pivot', 'order', '2:6e86fcd0262a', 'running', 10, '809e151a7ba8f017', 1798713618405259000, 1798713618766321490, 1798800018766321490, NULL, NULL);
INSERT INTO public.seawall_runs VALUES ('workflow:order:pending', 'order', '2:6e86fcd0262a', 'pending', 1, '4d919ab373ec93cc', 1798713619930923000, 1798713619930923000, NULL, NULL, NULL);
INSERT INTO public.seawall_runs VALUES ('workflow:order:to be retried', 'order', '2:6e86fcd0262a', 'running', 10, '809e151a7ba8f017', 1798713618405093000, 1798713618766394940, NULL, NULL, NULL);
INSERT INTO public.seawall_runs VALUES ('workflow:order:in a group', 'order', '2:6e86fcd0262a', 'running', 4, '0983c1285697546a', 1798713618404742000, 1798713618758412920, 1798800018744523860, NULL, NULL);
INSERT INTO public.seawall_runs VALUES ('workflow:order:waiting', 'order', '2:6e86fcd0262a', 'waiting', 8, '0a69379a164a0582', 1798713618405611000, 1798713618759674650, NULL, '["clerk"]', NULL);
INSERT INTO public.seawall_runs VALUES ('workflow:order:in a step', 'order', '2:6e86fcd0262a', 'running', 8, '76c1106d90bc614a', 1798713618404923000, 1798713618760915880, 1798800018760915880, NULL, NULL);
INSERT INTO public.seawall_runs VALUES ('workflow:order:past the pivot', 'order', '2:6e86fcd0262a', 'running', 12, '61d8c933d062e120', 1798713618405439000, 1798713618769873190, 1798800018769873190, NULL, NULL);
INSERT INTO public.seawall_runs VALUES ('workflow:order:in an undo', 'order', '2:6e86fcd0262a', 'compensating', 15, '61d8c933d062e120', 1798713618405775000, 1798713618769948660, 1798800018769948660, NULL, '["step ''pack'' failed: seawall.PermanentError: it''s \u00e9\ud83c\udf0a \"quoted\" \\ :name {braces}; step ''pack_later'' failed: seawall.PermanentError: it''s \u00e9\ud83c\udf0a \"quoted\" \\ :name {braces}"]');
INSERT INTO public.seawall_runs VALUES ('workflow:order:completed', 'order', '2:6e86fcd0262a', 'completed', 14, '91d09909d47c5833', 1798713618402916000, 1798713618772842020, NULL, NULL, NULL);
INSERT INTO public.seawall_runs VALUES ('workflow:order:pivot in doubt', 'order', '2:6e86fcd0262a', 'needs_attention', 13, '91d09909d47c5833', 1798713618406487000, 1798713618772876950, NULL, NULL, '["step ''charge'' failed: TimeoutError: it''s \u00e9\ud83c\udf0a \"quoted\" \\ :name {braces}; it is a pivot, and may have happened"]');
INSERT INTO public.seawall_runs VALUES ('workflow:order:undo gave up', 'order', '2:6e86fcd0262a', 'needs_attention', 18, 'b5eed744d1f99261', 1798713618406141000, 1798713618775547100, NULL, NULL, '["step ''pack'' failed: seawall.PermanentError: it''s \u00e9\ud83c\udf0a \"quoted\" \\ :name {braces}; step ''pack_later'' failed: seawall.PermanentError: it''s \u00e9\ud83c\udf0a \"quoted\" \\ :name {braces}","the undo of step ''reserve'' failed: seawall.PermanentError: it''s \u00e9\ud83c\udf0a \"quoted\" \\ :name {braces}"]');
INSERT INTO public.seawall_runs VALUES ('workflow:order:stuck past the pivot', 'order', '2:6e86fcd0262a', 'needs_attention', 15, 'b5eed744d1f99261', 1798713618406676000, 1798713618775586380, NULL, NULL, '["step ''ship'' failed: seawall.PermanentError: it''s \u00e9\ud83c\udf0a \"quoted\" \\ :name {braces}"]');
INSERT INTO public.seawall_runs VALUES ('workflow:order:compensated', 'order', '2:6e86fcd0262a', 'compensated', 17, 'b5eed744d1f99261', 1798713618404538000, 1798713618775620170, NULL, NULL, '["step ''pack'' failed: seawall.PermanentError: it''s \u00e9\ud83c\udf0a \"quoted\" \\ :name {braces}; step ''pack_later'' failed: seawall.PermanentError: it''s \u00e9\ud83c\udf0a \"quoted\" \\ :name {braces}"]');


INSERT INTO public.seawall_shared VALUES ('members:probes', 'c2dabace5fe484e2', '', 1798713619052136, 0);
INSERT INTO public.seawall_shared VALUES ('meters:atomic', '', '[1,100,86400000000000,1798713618834154,1885113618834154,1798713618834154,[],[1885113618834154,40]]', 1885113618834154, 41607092249212974);
INSERT INTO public.seawall_shared VALUES ('meters:sliding_window', '', '[3,100,86400000000000,1798713618838464,1885113618838464,1798713618838464,[],[0,1798713618838464,60]]', 1885113618838464, 16739597385700631);
INSERT INTO public.seawall_shared VALUES ('meters:token_bucket', '', '[2,100,86400000000000,1798713618843769,1850553618843769,1798713618843769,[],[1798713618843769,3456000000000000]]', 1850553618843769, 11304936664988561);
INSERT INTO public.seawall_shared VALUES ('breakers', 'bank', '["d4551a7e3bfc9ff0","OPEN",1798800018845580,1,[],{}]', 1798886418845580, 32883761068063464);
INSERT INTO public.seawall_shared VALUES ('processes', '5e86d09569fe0abf', '["f72d843a6876f709", "host", 16053, {"bank": "OPEN"}]', 1798713623846503, 43004155047879499);
INSERT INTO public.seawall_shared VALUES ('overrides', 'payments', '["FORCED_OPEN", "operator", "it''s \u00e9\ud83c\udf0a \"quoted\" \\ :name {braces}\n", 1798713618.847744, null]', 4952918418847744, 49305388896374158);
INSERT INTO public.seawall_shared VALUES ('overrides', 'search', '["DISABLED", "", "", 1798713618.848326, 1801305618.848326]', 1801910418848326, 2034962632518127);
INSERT INTO public.seawall_shared VALUES ('members:bulkhead:export', 'c690a358f9b5df2d', '', 1798713624409051, 0);
INSERT INTO public.seawall_shared VALUES ('members:rate_limiter:atomic', 'db944c23548fc5d4', '', 1798713624409051, 0);
INSERT INTO public.seawall_shared VALUES ('members:rate_limiter:sliding_window', '477dfed1a7f45c31', '', 1798713624409051, 0);
INSERT INTO public.seawall_shared VALUES ('members:rate_limiter:token_bucket', 'b9b6777d53d18012', '', 1798713624409051, 0);
INSERT INTO public.seawall_shared VALUES ('bulkheads', 'export', '{"c690a358f9b5df2d":[1,0,1798713619851423,1798713619851423,1798800019851423]}', 1798800019851423, 61325990869077500);


INSERT INTO public.seawall_versions VALUES ('queue', 1);
INSERT INTO public.seawall_versions VALUES ('workflow', 1);
INSERT INTO public.seawall_versions VALUES ('leases', 1);
INSERT INTO public.seawall_versions VALUES ('shared', 1);


ALTER TABLE ONLY public.seawall_jobs
    ADD CONSTRAINT seawall_jobs_pkey PRIMARY KEY (id);


ALTER TABLE ONLY public.seawall_journal
    ADD CONSTRAINT seawall_journal_pkey PRIMARY KEY (job, base);


ALTER TABLE ONLY public.seawall_leases
    ADD CONSTRAINT seawall_leases_pkey PRIMARY KEY (name);


ALTER TABLE ONLY public.seawall_plans
    ADD CONSTRAINT seawall_plans_pkey PRIMARY KEY (workflow, plan);


ALTER TABLE ONLY public.seawall_queue_depths
    ADD CONSTRAINT seawall_queue_depths_pkey PRIMARY KEY (name);


ALTER TABLE ONLY public.seawall_queue_promises
    ADD CONSTRAINT seawall_queue_promises_pkey PRIMARY KEY (queue, xid);


ALTER TABLE ONLY public.seawall_queues
    ADD CONSTRAINT seawall_queues_pkey PRIMARY KEY (name);


ALTER TABLE ONLY public.seawall_runs
    ADD CONSTRAINT seawall_runs_pkey PRIMARY KEY (job);


ALTER TABLE ONLY public.seawall_shared
    ADD CONSTRAINT seawall_shared_pkey PRIMARY KEY (board, name);


ALTER TABLE ONLY public.seawall_versions
    ADD CONSTRAINT seawall_versions_pkey PRIMARY KEY (feature);


CREATE INDEX seawall_jobs_delayed ON public.seawall_jobs USING btree (queue, run_at) WHERE (state = 'delayed'::text);


CREATE INDEX seawall_jobs_expiring ON public.seawall_jobs USING btree (queue, expires_at) WHERE ((expires_at IS NOT NULL) AND (finished_at IS NULL));


CREATE INDEX seawall_jobs_finished ON public.seawall_jobs USING btree (queue, state, finished_at) WHERE (finished_at IS NOT NULL);


CREATE UNIQUE INDEX seawall_jobs_keys ON public.seawall_jobs USING btree (queue, task, key) WHERE ((key IS NOT NULL) AND (state <> 'cancelled'::text) AND (state <> 'expired'::text));


CREATE INDEX seawall_jobs_ready ON public.seawall_jobs USING btree (queue, task, rank, run_at) WHERE (state = 'ready'::text);


CREATE INDEX seawall_jobs_running ON public.seawall_jobs USING btree (queue) WHERE (state = 'running'::text);


CREATE INDEX seawall_runs_listed ON public.seawall_runs USING btree (workflow, status, started_at);


CREATE INDEX seawall_shared_by_expiry ON public.seawall_shared USING btree (expires);




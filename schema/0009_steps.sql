-- Steps, the policy, and what it decided. None of this is versioned: a rollback leaves it as it is.

create table pgfs_data.step (
    workspace      integer not null,
    id             bigint not null,
    branch         integer not null,
    parent         bigint,          -- the step within which it began
    actor          text,
    agent          text,
    session        text,
    delegate       text,            -- the subagent that made the call
    call           text,            -- the agent's own id for it
    tool           text not null,
    command        text,            -- like the arguments, the prompt and the result: redacted, and cut short
    arguments      jsonb,
    arguments_hash text not null,   -- of all of them, before that
    prompt         text,
    model          text,
    trace_id       text,
    risk           text not null,
    rule           text,
    savepoint      text,            -- taken before it, for its risk
    status         text not null,   -- waiting, running, and then done, failed, interrupted or refused
    exit_status    integer,
    result         text,
    started_at     timestamptz not null,
    ended_at       timestamptz,
    mount          text,            -- that of the member through which it runs
    thinned        boolean not null default false,  -- gc has thinned some of its operations
    primary key (workspace, id),
    foreign key (workspace, branch) references pgfs_data.branch
);
create index step_by_parent on pgfs_data.step (parent, workspace) where parent is not null;
create index step_by_actor on pgfs_data.step (actor, workspace, id);
create index step_by_time on pgfs_data.step (branch, workspace, started_at);
create index step_unfinished on pgfs_data.step (branch, workspace) where ended_at is null;

-- The newest is in force.
create table pgfs_data.policy (
    workspace integer not null references pgfs_data.workspace,
    id        bigint not null,
    text      text not null,
    set_at    timestamptz not null,
    actor     text,
    primary key (workspace, id)
);

-- While one is alive, each step waits for its word.
create table pgfs_data.supervisor (
    workspace  integer not null references pgfs_data.workspace,
    id         uuid not null,
    branch     integer,  -- null for all
    expires_at timestamptz not null,
    primary key (workspace, id)
);

create table pgfs_data.decision (
    workspace  integer not null,
    id         bigint not null,
    branch     integer not null,
    at         timestamptz not null,
    kind       text not null,  -- step, approval, supervision, right, path, brake, review or policy
    actor      text,
    step       bigint,
    action     text not null,
    risk       text,
    reason     text,
    verdict    text not null,  -- waiting is the only one that changes
    expires_at timestamptz,
    supervisor uuid,           -- whose word it waits for
    decided_by text,
    decided_at timestamptz,
    primary key (workspace, id),
    foreign key (workspace, branch) references pgfs_data.branch
);
create index decision_waiting on pgfs_data.decision (kind, workspace) where verdict = 'waiting';

-- What a step did outside the tree.
create table pgfs_data.effect (
    workspace   integer not null,
    id          bigint not null,
    step        bigint not null,
    at          timestamptz not null,
    description text not null,
    inverse     text,           -- a shell command
    directory   text not null,  -- where that runs, from the tree's root
    state       text not null,  -- standing, undoing, undone or failed
    output      text,
    primary key (workspace, id),
    foreign key (workspace, step) references pgfs_data.step
);
create index effect_by_step on pgfs_data.effect (step, workspace);

create table pgfs_data.review (
    workspace integer not null references pgfs_data.workspace,
    id        bigint not null,
    source    bigint not null,   -- the version that was reviewed
    target    integer not null,  -- the branch that it would go into
    policy    bigint not null,   -- 0 for the default one
    passed    boolean not null,
    primary key (workspace, id)
);

create function pgfs_data.next_entry(ws integer) returns bigint language sql as $$
    update pgfs_data.workspace set next_entry = next_entry + 1 where id = ws returning next_entry - 1
$$;

-- These steps, and all that began within them.
create function pgfs_data.step_family(ws integer, roots bigint[]) returns bigint[] language sql stable strict as $$
    with recursive family(id) as (
        select unnest(roots)
        union
        select s.id from family f, pgfs_data.step s where s.parent = f.id and s.workspace = ws
    )
    select coalesce(array_agg(id order by id), '{}') from family
$$;

-- The trees just before a step's first operation, and just after the last that it made before it ended.
create function pgfs_data.step_bounds(ws integer, step_id bigint, out before bigint, out after bigint)
language plpgsql stable strict as $$
declare
    s pgfs_data.step;
    line int8multirange;
    first bigint;
begin
    select * into s from pgfs_data.step t where t.workspace = ws and t.id = step_id;
    if not found then
        perform pgfs_data.refuse(format('There is no step %s.', step_id), 'pgfs steps');
    end if;
    if s.thinned then
        perform pgfs_data.refuse_thinned(format('gc has thinned the history of step %s.', step_id),
                                         'pgfs savepoints lists trees that were kept');
    end if;
    line := pgfs_data.timeline(ws, s.branch);
    select min(o.version), max(o.version + coalesce(o.span, 0)) into first, after
    from unnest(pgfs_data.step_family(ws, array[step_id])) member, pgfs_data.operation o
    where o.step = member and o.workspace = ws and o.version <@ line and o.at <= coalesce(s.ended_at, 'infinity');
    if first is null then
        before := pgfs_data.version_at(ws, s.branch, s.started_at, s.started_at);
        after := before;
    else
        before := coalesce((select g.replaced from pgfs_data.segment g
                            where g.workspace = ws and g.number = pgfs_data.segment_of(first)
                              and first = pgfs_data.first_version(g.number)), first - 1);
    end if;
end $$;

create function pgfs_data.resolve_step(ws integer, spelled text) returns bigint language plpgsql stable strict as $$
declare
    m text[] := regexp_match(spelled, '^step:([0-9]{1,18})(\^?)$');
begin
    if m is null then
        perform pgfs_data.refuse(format('"%s" is not a step.', spelled),
                                 'write step:42 for just after it, and step:42^ for just before');
    end if;
    return (select case when m[2] = '^' then b.before else b.after end from pgfs_data.step_bounds(ws, m[1]::bigint) b);
end $$;

create view pgfs.steps with (security_invoker) as
select w.name as workspace, b.name as branch, s.id as step, s.actor, s.session, s.tool, s.command, s.prompt, s.status,
       s.started_at, s.ended_at, s.parent, s.agent, s.delegate, s.call, s.arguments, s.arguments_hash, s.result, s.exit_status,
       s.risk, s.rule, s.savepoint, s.model, s.trace_id
from pgfs_data.step s
join pgfs_data.workspace w on w.id = s.workspace and w.deleted_at is null
join pgfs_data.branch b on b.workspace = s.workspace and b.id = s.branch;

create view pgfs.decisions with (security_invoker) as
select w.name as workspace, b.name as branch, d.id as decision, d.at, d.kind, d.actor, d.step, d.action, d.risk,
       d.reason, d.verdict, d.expires_at, d.decided_by, d.decided_at
from pgfs_data.decision d
join pgfs_data.workspace w on w.id = d.workspace and w.deleted_at is null
join pgfs_data.branch b on b.workspace = d.workspace and b.id = d.branch;

create view pgfs.effects with (security_invoker) as
select w.name as workspace, b.name as branch, e.id as effect, e.step, s.actor, e.at, e.description, e.inverse,
       e.directory, e.state, e.output
from pgfs_data.effect e
join pgfs_data.step s on s.workspace = e.workspace and s.id = e.step
join pgfs_data.workspace w on w.id = e.workspace and w.deleted_at is null
join pgfs_data.branch b on b.workspace = s.workspace and b.id = s.branch;

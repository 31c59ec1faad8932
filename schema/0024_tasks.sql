-- Tasks. A task is one prompt with all its steps, or one step that has no prompt and is in no other step.

alter table pgfs_data.step
    add task bigint,
    add turn bigint;  -- a random number for each prompt that a hook reported, which tells two equal prompts apart
create index step_by_task on pgfs_data.step (task, workspace, id);
create index step_by_session on pgfs_data.step (session, workspace, id) where session is not null;

alter table pgfs_data.workspace add next_task bigint not null default 1;
grant update (next_task) on pgfs_data.workspace to public;

-- As in 0015, but for next_task.
create or replace function pgfs_data.guard_workspace() returns trigger
language plpgsql set search_path = pg_catalog, pg_temp as $$
begin
    perform pgfs_data.insist(
        new.next_inode >= old.next_inode and new.next_segment >= old.next_segment and new.next_step >= old.next_step
        and new.next_entry >= old.next_entry and new.next_task >= old.next_task, 'counters only rise');
    -- A name that is taken would be refused, and so be known.
    perform pgfs_data.insist(old.name in (new.name, new.name || '@deleted-' || old.id)
                             or new.name = old.name || '@deleted-' || old.id, 'a workspace keeps its name');
    if not (pgfs_data.differ_only_in(old, new, 'next_inode', 'wal_timeline', 'next_segment', 'next_step', 'next_entry',
                                     'next_task')
            and new.wal_timeline in (old.wal_timeline, pgfs_data.wal_timeline())
            and new.next_inode - old.next_inode <= 1 << 30 and new.next_segment - old.next_segment <= 1
            and new.next_step - old.next_step <= 1 and new.next_entry - old.next_entry <= 1
            and new.next_task - old.next_task <= 1) then
        perform pgfs_data.require(old.id, 'admin');
    end if;
    return new;
end $$;

-- The task that a step continues, judged by the steps before it. Null if it begins one.
-- It is volatile to see a parallel call, which may have been committed while this one waited for its number.
create function pgfs_data.task_continued(new pgfs_data.step) returns bigint
language plpgsql volatile set search_path = pg_catalog, pg_temp as $$
declare
    earlier pgfs_data.step;
begin
    if new.parent is not null then
        select * into earlier from pgfs_data.step s where s.workspace = new.workspace and s.id = new.parent;
        -- An agent that was started inside a step has prompts of its own.
        if found and (new.prompt is null and new.turn is null or new.prompt = earlier.prompt
                      or new.agent is not null and new.session = earlier.session) then
            return earlier.task;
        end if;
    end if;
    if new.agent is null and new.prompt is null then
        return null;
    end if;
    if new.delegate is not null then  -- a subagent may work on after the next prompt
        select * into earlier from pgfs_data.step s
        where s.session = new.session and s.workspace = new.workspace and s.id < new.id and s.branch = new.branch
          and s.delegate = new.delegate order by s.id desc limit 1;
        if found then
            return earlier.task;
        end if;
    end if;
    if new.session is null then
        select * into earlier from pgfs_data.step s
        where s.actor = new.actor and s.workspace = new.workspace and s.id < new.id and s.branch = new.branch
          and s.session is null and s.prompt is not null order by s.id desc limit 1;
    else
        select * into earlier from pgfs_data.step s
        where s.session = new.session and s.workspace = new.workspace and s.id < new.id and s.branch = new.branch
          and (new.agent is not null or s.actor = new.actor and s.prompt is not null)
          and (s.delegate is null
               or s.id = (select min(t.id) from pgfs_data.step t where t.task = s.task and t.workspace = s.workspace))
        order by s.id desc limit 1;
    end if;
    return case
        when new.turn is not null then case when new.turn = earlier.turn then earlier.task end
        when new.prompt is null then earlier.task
        -- Steps of format 1 have no turn. There the savepoint that ends a task separates two equal prompts.
        when new.prompt = earlier.prompt and (new.agent is null or not exists (
                 select from pgfs_data.savepoint p
                 where p.workspace = new.workspace and p.branch = new.branch and p.actor = new.actor and p.automatic
                   and p.created_at > earlier.started_at and p.created_at < new.started_at
                   and p.message ^@ 'after a task')) then earlier.task
    end;
end $$;

create function pgfs_data.task_for(new pgfs_data.step) returns bigint
language plpgsql volatile set search_path = pg_catalog, pg_temp as $$
declare
    task bigint := pgfs_data.task_continued(new);
begin
    if task is null then
        update pgfs_data.workspace w set next_task = w.next_task + 1 where w.id = new.workspace
        returning w.next_task - 1 into task;
    end if;
    return task;
end $$;

create function pgfs_data.set_task() returns trigger language plpgsql set search_path = pg_catalog, pg_temp as $$
begin
    new.task := pgfs_data.task_for(new);
    return new;
end $$;

create trigger set_task before insert on pgfs_data.step
for each row when (current_setting('pgfs.restoring', true) is distinct from 'on')
execute function pgfs_data.set_task();

-- For steps that format 1 stored, in a database or in a backup.
create function pgfs_data.number_tasks(ws integer) returns void
language plpgsql volatile set search_path = pg_catalog, pg_temp as $$
declare
    s pgfs_data.step;
    known bigint;
    next bigint := (select w.next_task from pgfs_data.workspace w where w.id = ws);
begin
    for s in select * from pgfs_data.step t where t.workspace = ws and t.task is null order by t.id loop
        known := pgfs_data.task_continued(s);
        update pgfs_data.step t set task = coalesce(known, next) where t.workspace = ws and t.id = s.id;
        next := next + (known is null)::integer;
    end loop;
    update pgfs_data.workspace w set next_task = next where w.id = ws and w.next_task <> next;
end $$;

select pgfs_data.number_tasks(id) from pgfs_data.workspace;

-- The task's steps, and all that began within them.
create function pgfs_data.task_steps(ws integer, task_id bigint) returns bigint[] language sql stable strict
return pgfs_data.step_family(ws, array(select id from pgfs_data.step where task = task_id and workspace = ws));

-- A branch's tasks, newest first: its own, and those that wrote to its tree before it was forked.
create function pgfs_data.latest_tasks(ws integer, branch_id integer) returns setof pgfs_data.step
language sql stable as $$
    select s.* from pgfs_data.step s
    where s.workspace = ws and s.task is not null
      and s.id = (select min(t.id) from pgfs_data.step t where t.task = s.task and t.workspace = ws)
      and (s.branch = branch_id or exists (
               select from pgfs_data.step t where t.task = s.task and t.workspace = ws
                 and (t.branch = branch_id or t.branch < branch_id and exists (
                          select from pgfs_data.log_of_step(ws, t.id) o
                          where o.version <@ (select pgfs_data.timeline(ws, branch_id))))))
    order by s.task desc
$$;

-- `spelled` is a number, or "last".
create function pgfs_data.find_task(ws integer, branch_id integer, spelled text) returns bigint
language plpgsql stable strict as $$
declare
    number bigint := case when spelled = 'last' then (select t.task from pgfs_data.latest_tasks(ws, branch_id) t limit 1)
                          else substring(spelled from '^[0-9]{1,18}$')::bigint end;
begin
    if number is null and spelled = 'last' then
        perform pgfs_data.refuse('This branch has no tasks.', 'pgfs run and agents with hooks make them');
    elsif number is null then
        perform pgfs_data.refuse(format('"%s" is not a task.', spelled), 'give a number from pgfs tasks, or last');
    elsif not exists (select from pgfs_data.step s where s.task = number and s.workspace = ws) then
        perform pgfs_data.refuse_unknown(format('There is no task %s.', number), 'pgfs tasks');
    end if;
    return number;
end $$;

-- The trees just before a task's first operation and just after its last, on this branch if it has steps there, and else
-- on the branch where it began. What a command's programs wrote after its step had ended does not count.
-- A dev server or a database's own server may write a task's commits, so all of a database's log meanwhile counts.
create function pgfs_data.task_bounds(ws integer, branch_id integer, task_id bigint, out before bigint, out after bigint)
language plpgsql stable strict as $$
declare
    members bigint[] := pgfs_data.task_steps(ws, task_id);
    opening pgfs_data.step;
    line int8multirange;
    during int8multirange;
    first bigint;
begin
    if exists (select from pgfs_data.step s where s.workspace = ws and s.id = any(members) and s.thinned) then
        perform pgfs_data.refuse_thinned(format('gc has thinned the history of task %s.', task_id),
                                         'pgfs savepoints lists trees that were kept');
    end if;
    select * into opening from pgfs_data.step s where s.task = task_id and s.workspace = ws
    order by s.branch <> branch_id, s.id limit 1;
    line := pgfs_data.timeline(ws, opening.branch);
    select min(o.version), max(o.version + coalesce(o.span, 0)) into first, after
    from unnest(members) member,
         lateral (select * from pgfs_data.step where workspace = ws and id = member offset 0) s,
         lateral (select * from pgfs_data.log_of_step(ws, member) offset 0) o
    where o.version <@ line and (o.at <= coalesce(s.ended_at, 'infinity') or s.agent is not null and s.command is null);
    if exists (select from pgfs_data.entry_version
               where (workspace, directory, name) = (ws, 1, '.pgfs-layer'::bytea)) then
        select int8multirange(int8range(min(version), max(version), '(]')) into during
        from (select min(s.started_at), max(s.ended_at) from pgfs_data.step s
              where s.workspace = ws and s.id = any(members) and s.branch = opening.branch) task(started, ended),
             unnest(array[started, coalesce(ended, started)]) moment,
             pgfs_data.version_at(ws, opening.branch, moment, moment) version;
        select least(first, min(o.version)), greatest(after, max(o.version)) into first, after
        from pgfs_data.log_in(ws, line * during) o
        where o.kind = 'write' and o.path like '/.pgfs-layer/db/%/data/pg\_wal/%';
    end if;
    if first is null then
        before := pgfs_data.version_at(ws, opening.branch, opening.started_at, opening.started_at);
        after := before;
    else
        before := coalesce((select g.replaced from pgfs_data.segment g
                            where g.workspace = ws and g.number = pgfs_data.segment_of(first)
                              and first = pgfs_data.first_version(g.number)), first - 1);
    end if;
end $$;

create function pgfs_data.resolve_task(ws integer, branch_id integer, spelled text) returns bigint
language plpgsql stable strict as $$
declare
    m text[] := regexp_match(spelled, '^task:(.*?)(\^?)$');
begin
    return (select case when m[2] = '^' then b.before else b.after end
            from pgfs_data.task_bounds(ws, branch_id, pgfs_data.find_task(ws, branch_id, m[1])) b);
end $$;

-- As in 0005, but for tasks.
create or replace function pgfs_data.is_reserved_name(name text) returns boolean language plpgsql stable as $$
begin
    return name = 'now' or name ~ '^v?\d{11,}$' or name ~ '^(step|task):'
        or pgfs_data.parse_moment(name, now()) is not null;
exception when sqlstate 'PF001' then
    return true;
end $$;

create or replace view pgfs.steps with (security_invoker) as
select w.name as workspace, b.name as branch, s.id as step, s.actor, s.session, s.tool, s.command, s.prompt, s.status,
       s.started_at, s.ended_at, s.parent, s.agent, s.delegate, s.call, s.arguments, s.arguments_hash, s.result, s.exit_status,
       s.risk, s.rule, s.savepoint, s.model, s.trace_id, s.task
from pgfs_data.step s
join pgfs_data.workspace w on w.id = s.workspace and w.deleted_at is null
join pgfs_data.branch b on b.workspace = s.workspace and b.id = s.branch;

create view pgfs.tasks with (security_invoker) as
select w.name as workspace, b.name as branch, s.task, s.actor, s.agent, s.session, s.prompt,
       case when s.prompt is null then s.command end as command, s.started_at, t.ended_at, t.steps
from pgfs_data.step s
join pgfs_data.workspace w on w.id = s.workspace and w.deleted_at is null
join pgfs_data.branch b on b.workspace = s.workspace and b.id = s.branch
join lateral (select array_agg(id order by id) as steps,
                     case when every(ended_at is not null) then max(ended_at) end as ended_at
              from pgfs_data.step where task = s.task and workspace = s.workspace) t on true
where s.id = (select min(id) from pgfs_data.step where task = s.task and workspace = s.workspace);
grant select on pgfs.tasks to public;

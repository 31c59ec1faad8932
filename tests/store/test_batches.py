from tests.support.trees import commit


def test_a_batch_that_keeps_failing_is_cut_down_until_it_passes(own_machine):
    mount = own_machine.mount()
    own_machine.psql("""
        create function too_much() returns trigger language plpgsql as $$ begin
            if new.last_version - new.first_version >= 20 then raise query_canceled; end if;
            return new;
        end $$;
        create trigger slow_link before insert on pgfs_data.batch for each row execute function too_much()
    """)
    for number in range(100):
        (mount / str(number)).mkdir()
    commit(mount)
    assert len(mount.json("ls", "now")) == 100
    mount.check()

import hashlib
from urllib.parse import urlsplit

# As at Neon, the refusal comes at the commit. With md5, a password that came as it is can be told from a verifier.
REFUSING_VERIFIERS = """
    alter database pgfs set password_encryption = md5;
    create function public.refuse() returns trigger language plpgsql as $$
    begin
        if (select rolpassword from pg_authid where rolname = new.role) like 'SCRAM%' then
            raise 'this server only supports being given plaintext passwords' using errcode = 'XX000';
        end if;
        return null;
    end $$;
    create constraint trigger refuse after insert on pgfs_data.token initially deferred
    for each row execute function public.refuse()
"""


def test_the_password_itself_goes_only_to_a_server_that_refuses_its_verifier(machines):
    machine = machines()
    mount = machine.mount("work", "-w", "shop")
    stored = "select rolpassword from pg_authid where rolname = '{role}'".format
    usual = mount.json("token", "create", "--read")
    assert (usual["warnings"], machine.psql(stored(**usual))[:14]) == ([], "SCRAM-SHA-256$")
    machine.psql(REFUSING_VERIFIERS)
    made = mount.json("token", "create", "password", "--read")
    assert "was sent the password itself" in made["warnings"][0]
    secret = urlsplit(made["dsn"]).password + made["role"]
    assert machine.psql(stored(**made)) == "md5" + hashlib.md5(secret.encode()).hexdigest()
    assert machine.psql("select count(*) from pg_roles where rolname like 'pgfs\\_%'") == "2"

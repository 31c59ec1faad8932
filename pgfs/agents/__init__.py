"""What pgfs knows about coding agents. `vendors` has an entry for each.

`installation` puts hooks into an agent's settings file, and must keep every byte of the user's own. The hooks run the
`launcher`, which runs `hook`, which sends each event to the daemon. `events` parses it there. `attribution` then
decides which actor and step each write belongs to.
"""

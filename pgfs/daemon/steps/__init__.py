"""Steps and the policy in a writable mount.

A step is an agent's tool call, a `pgfs run`, or a `step()` of the API. `admission` decides whether it may run, and
`running_steps` tracks it until it ends. The daemon keeps the open steps in memory, since it must name the step of each
write without a query.
"""

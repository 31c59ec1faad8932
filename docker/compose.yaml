# PostgreSQL, a mount, and an agent that works in it. docs/operating/clusters.md explains it.
name: pgfs

services:
  db:
    image: postgres:17
    environment:
      POSTGRES_USER: pgfs
      POSTGRES_PASSWORD_FILE: /run/secrets/password
    secrets: [password]
    volumes: [database:/var/lib/postgresql/data]
    networks: [database]
    shm_size: 256m
    healthcheck:
      # Over TCP, since the server that initialises the cluster listens only on its socket.
      test: [CMD, pg_isready, --host=127.0.0.1, --username=pgfs]
      interval: 5s
      start_period: 60s
    restart: unless-stopped

  pgfs:
    image: pgfs
    build:
      context: ..
      dockerfile: docker/Dockerfile
    pull_policy: never
    environment:
      PGFS_DSN: postgresql://pgfs@db/pgfs
      PGFS_PASSWORD_FILE: /run/secrets/password
      PGFS_WORKSPACE: ${PGFS_WORKSPACE:-work}
      PGFS_OWNER: ${AGENT_USER:-1000:1000}
      PGFS_OUTSIDE_ACTOR: ${AGENT_NAME:-agent}
    secrets: [password]
    devices: [/dev/fuse]
    cap_add: [SYS_ADMIN]
    security_opt: [apparmor=unconfined]  # Docker's profile forbids every mount
    volumes:
      - home:/var/lib/pgfs
      - type: bind
        source: ${PGFS_SHARE:-/srv/pgfs}
        target: /mnt/pgfs
        bind: {propagation: rshared}
    networks: [database]
    depends_on:
      db: {condition: service_healthy}
    stop_grace_period: 60s  # to commit the queue
    restart: unless-stopped

  agent:
    image: ${AGENT_IMAGE:-debian:bookworm-slim}
    command: [sleep, infinity]
    init: true
    user: ${AGENT_USER:-1000:1000}
    working_dir: /mnt/pgfs/work
    volumes:
      # The directory above the mount, so that the agent also sees the next one after a restart.
      - type: bind
        source: ${PGFS_SHARE:-/srv/pgfs}
        target: /mnt/pgfs
        bind: {propagation: rslave}
    depends_on:
      pgfs: {condition: service_healthy}

  metrics:
    profiles: [metrics]
    image: pgfs
    pull_policy: never
    command: [pgfs, metrics, --listen, "0.0.0.0:9477"]
    volumes: [home:/var/lib/pgfs]
    ports: ["127.0.0.1:9477:9477"]
    networks: [metrics]
    healthcheck: {disable: true}
    depends_on: [pgfs]
    restart: unless-stopped

networks:
  database: {internal: true}  # the agent is not on it
  metrics:

volumes:
  database:
  home:

secrets:
  password:
    file: password

# From the repository's root: docker build -f docker/Dockerfile -t pgfs .
FROM debian:bookworm-slim AS build
RUN apt-get update \
    && apt-get install -y --no-install-recommends \
        ca-certificates gcc libc6-dev libfuse3-dev pkg-config python3-dev python3-venv \
    && python3 -m venv /opt/pgfs
WORKDIR /source
COPY pyproject.toml hatch_build.py README.md ./
COPY schema schema
COPY pgfs pgfs
RUN /opt/pgfs/bin/pip install --no-cache-dir --disable-pip-version-check '.[all]'

FROM debian:bookworm-slim
RUN apt-get update \
    && apt-get install -y --no-install-recommends ca-certificates fuse3 postgresql-client python3 tini \
    && rm -rf /var/lib/apt/lists/* \
    && install -d -m 700 /var/lib/pgfs \
    && ln -s /opt/pgfs/bin/pgfs /usr/local/bin/pgfs
COPY --from=build /opt/pgfs /opt/pgfs
COPY docker/entrypoint /usr/local/bin/pgfs-entrypoint
ENV PGFS_HOME=/var/lib/pgfs \
    PGFS_DIRECTORY=/mnt/pgfs/work \
    PGPASSFILE=/dev/shm/pgpass
# It holds the spool: what is acknowledged and not yet committed.
VOLUME /var/lib/pgfs
# Not the mount itself: a container cannot start in one that a crash has left behind.
WORKDIR /mnt/pgfs
HEALTHCHECK --interval=10s --timeout=15s --start-period=60s CMD ["pgfs-entrypoint", "health"]
ENTRYPOINT ["tini", "-s", "--", "pgfs-entrypoint"]

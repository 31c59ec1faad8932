# What the installing scripts share. They source it.

export PATH=$PATH:/usr/local/sbin:/usr/sbin:/sbin

say() { printf 'pgfs: %s\n' "$*" >&2; }
fail() { printf 'pgfs: %s\nhint: %s\n' "$1" "$2" >&2; exit 1; }
has() { command -v "$1" >/dev/null; }

as_root() {
    if ((EUID == 0)); then "$@"
    elif has sudo; then sudo "$@"
    else fail "This needs root, and sudo is not installed." "run $0 as root, or install sudo"
    fi
}

# pgfs and its tests need only the programs of these packages, so no database is created and no service is left enabled.
# The lock is for installers that run side by side.
apt_install() {
    say "installing with apt-get: $*"
    as_root flock /var/lib/apt sh -ec '
        export DEBIAN_FRONTEND=noninteractive
        settings=/etc/postgresql-common/createcluster.d policy=/usr/sbin/policy-rc.d
        made=$settings/pgfs.conf
        trap "rm -f \$made; rmdir -p $settings 2>/dev/null || true" EXIT
        trap "exit 1" HUP INT TERM
        mkdir -p $settings
        echo "create_main_cluster = false" >$made
        if [ ! -e $policy ]; then
            made="$made $policy"
            printf "#!/bin/sh\nexit 101\n" >$policy
            chmod 755 $policy
        fi
        apt-get -qq update
        apt-get -qq install -y --no-install-recommends "$@" >/dev/null
        for package; do
            case $package in pgbouncer | patroni | etcd-server) service=${package%-server} ;; *) continue ;; esac
            if command -v systemctl >/dev/null; then systemctl --quiet disable $service; fi
            if [ -d /run/systemd/system ]; then systemctl stop $service; fi
            if [ -e /etc/init.d/$service ]; then update-rc.d $service disable; fi
        done' sh "$@"
}

#!/usr/bin/env bash
# unpack-postgresql.sh MAJOR DIRECTORY
# Unpacks that version of PostgreSQL and its libraries from the release of Debian or Ubuntu that had it, through this
# machine's mirror. It needs no root, and changes no installed package.
# conda-forge's 15 and 16 would not do: they lack lz4, and so cannot read what a distribution's build has stored.
set -euo pipefail
fail() { printf 'pgfs: %s\nhint: %s\n' "$1" "$2" >&2; exit 1; }
[[ $# == 2 && $1 =~ ^[0-9]+$ ]] || fail "This needs a major version and a directory." "bash $0 15 DIRECTORY"
major=$1 target=$(realpath -m -- "$2")
[[ ! -e $target ]] || fail "$target exists." "move it away, and run this again"

umask 022 # root's server runs under another account
mkdir -p "${target%/*}"
work=$(mktemp -d "${target%/*}/.unpacking.XXXXXX")
trap 'rm -rf "$work"' EXIT
chmod 755 "$work"
cd "$work"
mkdir -p lists/partial cache/archives/partial none tree/bin
touch status
cat >apt.conf <<'END'
#clear APT::Update::Post-Invoke; #clear APT::Update::Post-Invoke-Success; #clear APT::Default-Release;
Acquire::Languages "none"; APT::Install-Recommends "false";
END
apt() {
    apt-get -qq -c apt.conf -o Dir::Etc::SourceList="$work/sources.list" -o Dir::Etc::SourceParts="$work/none" \
        -o Dir::Etc::Preferences="$work/status" -o Dir::Etc::PreferencesParts="$work/none" -o Dir::State="$work" \
        -o Dir::State::Lists="$work/lists" -o Dir::State::Status="$work/status" -o Dir::Cache="$work/cache" "$@"
}

plan=
# shellcheck disable=SC2016
for mirror in $(apt-get indextargets --no-release-info --format '$(REPO_URI)' 'Component: main' | grep -v security | uniq); do
    case $mirror in *ubuntu*) family=ubuntu ;; *debian*) family=debian ;; *) continue ;; esac
    case $family-$major in
        debian-15) release=bookworm ;;
        debian-17) release=trixie ;;
        debian-*) release=oldstable ;;
        ubuntu-16) release=noble ;;
        ubuntu-17) release=questing ;;
        *) release=resolute ;;
    esac
    for suite in "$release" "$release-updates"; do
        echo "deb [signed-by=/usr/share/keyrings/$family-archive-keyring.gpg] $mirror $suite main"
    done >sources.list
    echo "pgfs: fetching PostgreSQL $major of $release from $mirror" >&2
    apt update && plan=$(apt --simulate install "postgresql-$major") && break
done
[[ -n $plan ]] || fail "No mirror of this machine has PostgreSQL $major." \
    "check the network, or install postgresql-$major from https://www.postgresql.org/download/"

# The C library must be the system's. pgfs uses neither Perl nor the JIT compiler.
mapfile -t packages < <(awk '$1 == "Inst" { print $2 }' <<<"$plan" | grep -E "^(lib|zlib|postgresql(-client)?-$major\$)" |
    grep -vE '^(libc6|libc-|libllvm|libz3)|perl')
apt download "${packages[@]}" 2> >(grep -v unsandboxed >&2)
for package in ./*.deb; do dpkg-deb --extract "$package" tree; done
rm -rf tree/usr/share/{doc,locale,man} "tree/usr/lib/postgresql/$major/lib/bitcode"

cat >tree/run <<END
#!/bin/sh
top=\$(dirname "\$(readlink -f "\$0")")
for libraries in "\$top"/lib/*-linux-*/ "\$top"/usr/lib/*-linux-*/; do path=\${path:+\$path:}\$libraries; done
LD_LIBRARY_PATH=\$path exec "\$top/usr/lib/postgresql/$major/bin/\${0##*/}" "\$@"
END
chmod 755 tree/run
for program in "tree/usr/lib/postgresql/$major/bin"/*; do ln -sf ../run "tree/bin/${program##*/}"; done
version=$(tree/bin/postgres --version) || fail "That build does not run on this system." \
    "install postgresql-$major from https://www.postgresql.org/download/"
find tree \( -type f -o -type d \) -exec sync {} +
mv tree "$target"
echo "pgfs: $version is in $target" >&2

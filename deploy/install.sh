#!/usr/bin/env bash
# Installs or upgrades fundusd as a systemd service. It is idempotent, and keeps settings and data.
set -euo pipefail
umask 022
PATH=$PATH:/usr/sbin:/sbin

script_directory=$(cd "$(dirname "$0")" && pwd)
install_root=/opt/fundusd
config_path=/etc/fundusd/fundusd.toml
python=python3.14
extras=$(cat $install_root/current/extras 2>/dev/null || true)

exit_with_error() { echo "$*" >&2; exit 1; }
run_as_service_user() { (cd / && runuser --user fundusd -- "$@"); }
is_systemd_running() { [ -d /run/systemd/system ]; }

while [ $# -gt 0 ]; do
    case "$1/$#" in
        --extras/1 | --python/1) exit_with_error "$1 needs a value." ;;
        --extras/*) extras=$2 ;;
        --python/*) python=$2 ;;
        *) exit_with_error "Usage: install.sh [--extras cuda,ldap,postgresql] [--python /path/to/python3.14]" ;;
    esac
    shift 2
done

check_prerequisites() {
    [ "$(id -u)" = 0 ] || exit_with_error "Run this as root."
    [[ $extras =~ ^((cuda|dask|ldap|monai|parquet|postgresql|train)(,|$))*$ ]] ||
        exit_with_error "The extras are cuda, dask, ldap, monai, parquet, postgresql and train, separated by commas."
    "$python" -c 'import sys; sys.exit(sys.version_info[:2] != (3, 14))' ||
        exit_with_error "fundusd needs Python 3.14. Specify one with --python."
    "$python" -c 'import ensurepip' 2>/dev/null || exit_with_error "Python's venv module is missing. Install python3.14-venv."
    [ -d "$script_directory/wheels" ] || command -v g++ >/dev/null || exit_with_error "pyjpegls is built from source. Install g++, or use a kit."
    case $("$python" -c 'import sys; print(sys.base_prefix)') in
        /root/* | /home/*) exit_with_error "The service cannot access a Python in a home directory. Specify another with --python." ;;
    esac
}

create_user_and_directories() {
    id fundusd >/dev/null 2>&1 ||
        useradd --system --user-group --home-dir /var/cache/fundusd --no-create-home --shell /usr/sbin/nologin fundusd
    install -d -m 755 $install_root/releases
    install -d -m 750 -g fundusd /etc/fundusd
    install -d -m 700 -o fundusd -g fundusd /var/lib/fundusd /var/cache/fundusd
}

# The new environment is built in its own directory, so a failure here leaves the current one running.
create_environment() {
    release_directory=$(mktemp -d "$install_root/releases/$(date +%Y%m%d-%H%M%S)-XXX")
    trap 'rm -rf "$release_directory"' EXIT
    chmod 755 "$release_directory"
    "$python" -m venv "$release_directory"
    if [ -d "$script_directory/wheels" ]; then
        pip_arguments=(--isolated --no-index --find-links "$script_directory/wheels" "$(echo "$script_directory"/wheels/fundusd-*.whl)${extras:+[$extras]}")
    else
        pip_arguments=(--constraint "$script_directory/../constraints.txt" "$script_directory/..${extras:+[$extras]}")
    fi
    echo "Installing packages in $release_directory."
    "$release_directory/bin/pip" install --quiet --disable-pip-version-check "${pip_arguments[@]}"
    echo "$extras" >"$release_directory/extras"
    run_as_service_user "$release_directory/bin/python" -c 'import daemon.cli, daemon.service.lifecycle'
    trap - EXIT
}

switch_environment() {
    if [ -e $install_root/current ]; then
        ln -sfn "$(readlink $install_root/current)" $install_root/previous
    fi
    ln -sfn "$release_directory" $install_root/current
    for candidate in "$install_root"/releases/*; do
        [ "$candidate" -ef $install_root/current ] || [ "$candidate" -ef $install_root/previous ] || rm -rf "$candidate"
    done
    install -D -m 755 "$script_directory/fundusd" /usr/local/bin/fundusd
    install -D -m 644 "$script_directory/fundusd.service" /etc/systemd/system/fundusd.service
    install -m 644 "$script_directory/alerts.yml" $install_root/alerts.yml
    install -m 644 "$script_directory/orthanc-rejection-notes.lua" $install_root/orthanc-rejection-notes.lua
}

write_settings() {
    "$release_directory/bin/fundusd" init --config $config_path --archive /var/lib/fundusd >/dev/null
    chgrp fundusd $config_path
    chmod 640 $config_path
}

check_prerequisites
create_user_and_directories
create_environment
was_running=
if is_systemd_running; then
    case $(systemctl is-active fundusd || true) in active | activating) was_running=yes && systemctl stop fundusd ;; esac
fi
switch_environment
[ -e $config_path ] || write_settings
if is_systemd_running; then
    systemctl daemon-reload
fi
if [ -n "$was_running" ]; then
    systemctl start fundusd
    echo "fundusd is upgraded and running."
else
    echo "fundusd is installed. Edit $config_path, run \`fundusd check\`, then \`systemctl enable --now fundusd\`."
fi

#!/usr/bin/env bash
# Creates an installation kit: a directory from which fundusd is installed without internet access.
# Run it on a machine with the same CPU architecture, Linux release and Python version as the target.
set -euo pipefail

if [ $# -lt 1 ] || [ $# -gt 2 ] || [ -e "$1" ]; then
    echo "Usage: [PYTHON=/path/to/python3.14] make-kit.sh OUTPUT_DIRECTORY [EXTRAS, such as ldap,postgresql]" >&2
    exit 1
fi
output_directory=$1
script_directory=$(cd "$(dirname "$0")" && pwd)
build_environment=$(mktemp -d)
trap 'rm -rf "$build_environment"' EXIT

"${PYTHON:-python3.14}" -m venv "$build_environment"
"$build_environment/bin/pip" wheel --quiet --disable-pip-version-check --wheel-dir "$output_directory/wheels" \
    --constraint "$script_directory/../constraints.txt" "$script_directory/..${2:+[$2]}"
cp -r "$script_directory"/{install.sh,fundusd,fundusd.service,alerts.yml,*.lua} "$script_directory/../docs" "$output_directory"
echo "Copy $output_directory to the server, and there run: sudo $(basename "$output_directory")/install.sh${2:+ --extras $2}"

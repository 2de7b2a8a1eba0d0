#!/usr/bin/env bash
# Exits 0 if the server on this host is ready. It needs no key or certificate, and only bash.
set -euo pipefail
address=${NIBBLE_HTTP_LISTEN:-127.0.0.1:8000}
exec 3<>"/dev/tcp/127.0.0.1/${address##*:}"
printf 'GET /health HTTP/1.0\r\n\r\n' >&3
read -r -t 4 _ status _ <&3
[[ $status == 200 ]]

#!/usr/bin/env bash
# Checks a running server with grpcurl alone, and exits 1 at the first thing that is wrong.
#
#   deploy/smoke.sh [HOST:PORT [TEXT]]
#
# With TEXT, the completion of the prompt below must contain it: a real model says Paris.
# NIBBLE_API_KEY, if it is set, is sent as the key.
set -euo pipefail
address=${1:-127.0.0.1:50051}
expected_text=${2:-}

fail() {
  printf 'FAILED: %s\n' "$*" >&2
  exit 1
}

# check NAME PATTERN REQUEST METHOD: the call succeeds, and its answer matches PATTERN.
check() {
  answer=$(call "$3" "$4") || fail "$1: $answer"
  [[ $answer =~ $2 ]] || fail "$1: there is no $2 in $answer"
  echo "ok: $1"
}

options=(-plaintext -connect-timeout 5 -max-time 120)
# grpcurl expands the variable itself, which keeps the key out of the process list.
# shellcheck disable=SC2016
[[ -z ${NIBBLE_API_KEY:-} ]] || options+=(-expand-headers -H 'authorization: Bearer ${NIBBLE_API_KEY}')
call() { grpcurl "${options[@]}" -d "$1" "$address" "$2" 2>&1; }

command -v grpcurl >/dev/null || fail "grpcurl is not on the PATH"
service=nibble.v1.Inference
request='{"prompt": "The capital of Italy is Rome. The capital of France is",
  "max_tokens": 8, "temperature": 0, "ignore_eos": true}'

# grpcurl spells a field as the server's release of Protocol Buffers tells it to.
check health '"SERVING"' '{}' grpc.health.v1.Health/Check
check model '"max(_c|C)ontext"' '{}' $service/GetModelInfo
check stream '"generated(_t|T)okens": 8' "$request" $service/GenerateStream
check generate '"generated(_t|T)okens": 8' "$request" $service/Generate

text=$(sed -n 's/^ *"text": \(".*"\),$/\1/p' <<<"$answer")
[[ $text == *"$expected_text"* ]] || fail "text: there is no $expected_text in $text"
echo "ok: text $text"

if answer=$(call '{"prompt": "a", "max_tokens": 1, "top_p": 2}' $service/Generate) ||
  [[ $answer != *InvalidArgument* ]]; then
  fail "a bad request was not refused as invalid: $answer"
fi
echo "ok: refusal"

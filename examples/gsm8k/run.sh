#!/usr/bin/env bash
# Further flags override the configuration.
here=$(dirname "$0")
exec "$here/../launch.sh" train --config "$here/grpo.yaml" "$@"

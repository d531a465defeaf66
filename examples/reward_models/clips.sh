#!/usr/bin/env bash
# A scalar reward model for generated audio. Flags override the configuration.
exec "$(dirname "$0")/../recipe.sh" reward reward_models/clips "$@"

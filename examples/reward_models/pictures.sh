#!/usr/bin/env bash
# A scalar reward model for generated images. Flags override the configuration.
exec "$(dirname "$0")/../recipe.sh" reward reward_models/pictures "$@"

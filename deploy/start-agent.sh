#!/bin/sh
# The command of the shipped pod. See docs/install.md.
exec holdfast agent --pod-config "$@"

#!/usr/bin/env bash
# Unpacks and builds the first release under target/first-release, for the upgrade test. It does so only once.
set -euo pipefail
cd "$(dirname "$0")/../../.."
commit=8ae03ec
target=x86_64-unknown-linux-musl
home=target/first-release
[[ -e $home/podledger ]] && exit

mkdir -p "$home"
git archive "$commit" | tar --extract --directory "$home"
# Its speed is not under test, and unoptimised it builds in a fraction of the time.
CARGO_PROFILE_RELEASE_OPT_LEVEL=0 CARGO_PROFILE_RELEASE_LTO=off release/with-tools cargo zigbuild --release --locked \
  --bin podledger --target "$target" --manifest-path "$home/Cargo.toml" --target-dir "$home/target"
mv "$home/target/$target/release/podledger" "$home/"
rm -rf "$home/target"

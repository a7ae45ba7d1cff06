# What a release needs beside Rust. release/with-tools installs these.
channels: [conda-forge]
dependencies:
  - crane=0.21
  - kubernetes-helm=4.2
  - python=3.12
  - pip
  - pip:
      # Zig compiles the C in ring and mimalloc for both processors, and links against musl.
      - cargo-zigbuild==0.24.0
      - ziglang==0.15.2

FROM rust:1.95-alpine AS build
RUN apk add --no-cache musl-dev
WORKDIR /src
COPY . .
# On Alpine the default target is musl, which links statically.
RUN cargo build --release --locked --bin podledger

FROM scratch
COPY --from=build /src/target/release/podledger /podledger
USER 65532:65532
ENTRYPOINT ["/podledger"]
CMD ["serve"]

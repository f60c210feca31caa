FROM rust:1.94-bookworm AS build
WORKDIR /source
COPY . .
RUN cargo install --locked --path . --root /installed

FROM debian:bookworm-slim
COPY --from=build /installed/bin/linattn /usr/local/bin/
# Downloads and packed weights go to /cache.
RUN useradd linattn && install -d -o linattn /cache
ENV XDG_CACHE_HOME=/cache
VOLUME /cache
USER linattn
EXPOSE 8000
ENTRYPOINT ["linattn"]

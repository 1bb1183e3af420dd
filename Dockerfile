ARG BASE=python:3.15-slim

# The checkout stays in this stage, so no layer of the image holds more of it than the wheel does.
FROM $BASE AS build
COPY . /source
RUN pip wheel --no-cache-dir --no-deps --wheel-dir /wheel /source

FROM $BASE

# The dependencies have a layer of their own, so that a change of code rebuilds in seconds.
COPY pyproject.toml /source/
RUN python -c "import tomllib; print(*tomllib.load(open('/source/pyproject.toml', 'rb'))['project']['dependencies'], sep='\n')" \
    | pip install --no-cache-dir --only-binary :all: --requirement /dev/stdin
COPY --from=build /wheel /source
RUN pip install --no-cache-dir --no-deps /source/*.whl && rm -r /source

USER 10001:10001
ENV HOME=/tmp
WORKDIR /tmp
ENTRYPOINT ["peerfit"]
CMD ["--help"]

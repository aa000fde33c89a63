#!/bin/sh
# Make sure that there is a redis-server: the one on PATH, or else conda-forge's (in the folder $1) or Debian's.
command -v redis-server >/dev/null && exit 0

if command -v micromamba >/dev/null; then
  micromamba create --quiet --yes --prefix "$PWD/$1" --channel conda-forge redis-server && exit 0
fi
if command -v conda >/dev/null; then
  conda create --quiet --yes --prefix "$PWD/$1" --override-channels --channel conda-forge redis-server && exit 0
fi
if command -v apt-get >/dev/null && [ "$(id -u)" = 0 ]; then
  apt-get update -qq && apt-get install -qq --yes redis-server && exit 0
fi
if command -v apt-get >/dev/null; then
  # Without root: unpack the packages that apt would install, and run the server from there.
  mkdir -p "$1/bin" "$1/root" && cd "$1" &&
    apt-get download $(apt-get install --simulate --no-install-recommends redis-tools | awk '/^Inst/ {print $2}') redis-tools &&
    for package in *.deb; do dpkg --extract "$package" root; done &&
    ln -sf redis-check-rdb root/usr/bin/redis-server &&
    printf '#!/bin/sh\nLD_LIBRARY_PATH="%s" exec "%s" "$@"\n' \
      "$(find "$PWD/root" -name '*.so*' -exec dirname {} \; | sort -u | paste -sd:)" "$PWD/root/usr/bin/redis-server" >bin/redis-server &&
    chmod +x bin/redis-server && exit 0
fi
echo "No redis-server could be obtained, so the tests that need one will be skipped. Install it, and run again." >&2

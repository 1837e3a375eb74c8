# shellcheck shell=bash
# Quicker ways to make what Automake and libtool describe. A recipe links to this folder.

# make on all cores, through ccache. It needs `use_ccache` and --disable-static.
quick_make() {
  make -j"$CPU_COUNT" CC="ccache $CC" CXX="ccache $CXX" \
    LIBTOOL="sh $RECIPE_DIR/autotools/libtool.sh \$(top_builddir)/libtool" "$@"
}

# make_ahead FOLDER [HEADER...]: does the part of its work that can go side by side. The headers are
# precompiled: they are those that most of its files read, which is half the work for a small one.
# What fails here, for good or for want of another file, is left to the ordinary make that must follow.
make_ahead() (
  cd "$1" || exit
  shift
  local ahead=(quick_make --keep-going -f Makefile -f "$RECIPE_DIR/autotools/ahead.mk")
  printf '#include "%s"\n' "$@" >precompiled.h
  if (($#)) && "${ahead[@]}" precompiled.h.gch; then
    export PRECOMPILED=$PWD/precompiled.h
    export CCACHE_PCH_EXTSUM=1 CCACHE_SLOPPINESS=pch_defines,time_macros CCACHE_COMPILERTYPE=gcc
  fi
  "${ahead[@]}" ahead || true
) 2>/dev/null

# beside COMMAND...: starts it in the background. Wait for $! before anything needs its files.
# A build with one job may have no memory for a second, so there it ends first.
beside() {
  "$@" &
  ((CPU_COUNT > 1)) || wait $!
}

# when_idle COMMAND...: its makes get the cores that others leave free as they link or install.
when_idle() (
  # shellcheck disable=SC2329 # The command calls it.
  make() { nice make "$@"; }
  "$@"
)

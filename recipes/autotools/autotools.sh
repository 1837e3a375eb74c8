# shellcheck shell=bash
# Quicker ways to make what Automake and libtool describe. A recipe links to this folder.

# make on all cores, through ccache. It needs `use_ccache` and --disable-static.
quick_make() {
  make -j"$CPU_COUNT" CC="ccache $CC" CXX="ccache $CXX" \
    LIBTOOL="sh $RECIPE_DIR/autotools/libtool.sh \$(top_builddir)/libtool" "$@"
}

# make_ahead FOLDER: does the part of its work that can go side by side. What fails here, for want
# of a file that is not made yet or for good, is left to the ordinary make that must follow.
make_ahead() {
  quick_make -C "$1" --keep-going -f Makefile -f "$RECIPE_DIR/autotools/ahead.mk" ahead 2>/dev/null ||
    true
}

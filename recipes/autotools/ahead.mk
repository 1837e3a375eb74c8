# Read after a folder's own Makefile. Automake visits subfolders one by one, and most hold too few
# files to fill the cores. `make ahead` visits those that come before "." side by side.

first_words = $(if $(filter-out .,$(firstword $1)),$(firstword $1) $(call first_words,$(wordlist 2,999,$1)))
early := $(call first_words,$(SUBDIRS))
# Other components link these.
shared := $(filter mca/common/%,$(early))

.PHONY: ahead $(early:%=ahead/%)
ahead: $(early:%=ahead/%) $(foreach library,$(LTLIBRARIES),$($(subst -,_,$(subst .,_,$(library)))_OBJECTS))
$(patsubst %,ahead/%,$(filter-out mca/common% mpi/%,$(filter mca/%,$(early)))): $(shared:%=ahead/%)
$(early:%=ahead/%): ahead/%:
	$(MAKE) -C $*

# GCC ignores a precompiled header that was made with a macro which only this folder defines.
precompile = $(filter-out $(filter -D%,$(AM_CPPFLAGS) $(AM_CFLAGS)),$(COMPILE)) -fPIC -DPIC
# ccache takes the sum for the header's content, since GCC's output differs each time.
%.h.gch: %.h
	@$(precompile) -E -dD $< | sha256sum >$@.sum
	$(AM_V_CC)CCACHE_DISABLE=1 $(precompile) -x c-header $< -o $@

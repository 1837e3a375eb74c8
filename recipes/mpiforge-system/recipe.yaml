# Installing `mpiforge-system=*=jp6` selects that system's builds from a channel that holds several.
# Virtual packages cannot do this: they do not tell Thor from Spark, and `docker build` has none.
package:
  name: mpiforge-system
  version: "1"

build:
  string: ${{ system }}

requirements:
  run:
    - if: arm_variant_type != "none"
      then: arm-variant * ${{ arm_variant_type }}

tests:
  - script: ls "$PREFIX"/conda-meta/mpiforge-system-*-${{ system }}.json

about:
  summary: Selects the packages that were built for one kind of machine
  license: BSD-3-Clause
  license_file: LICENSE

extra:
  always: true
  keep_build_string: true
  metapackage: true

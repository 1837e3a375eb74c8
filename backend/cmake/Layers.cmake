# Stops the build if a file of that layer names what it must not know. Leaving out the headers'
# folders would not do, since conda and Debian keep all headers in one.
function(forbid layer regex)
  file(GLOB_RECURSE files "${CSRC}/${layer}/*pp")
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${files})
  foreach(file IN LISTS files)
    file(STRINGS "${file}" line REGEX "${regex}" LIMIT_COUNT 1)
    if(line)
      message(FATAL_ERROR "${file} names something that csrc/${layer}/ must not know:\n${line}")
    endif()
  endforeach()
endfunction()

set(pytorch "PyTorch|ATen|c10|pybind|Python|(^|[^a-z_])(at::|torch[/:.])")
forbid(mpi "${pytorch}")
forbid(comm "${pytorch}|[<\"]mpi[./]")
forbid(core "${pytorch}|[<\"](mpi[./]|comm/)")

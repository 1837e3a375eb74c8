# Describes an installed PyTorch as the target `pytorch`, by reading its files.
#
# find_package(Torch) would demand a CUDA toolkit, and importing torch cannot work in a cross build.
# Set PYTORCH_DIR to the `torch` package's folder, and nothing is asked of the interpreter.

if(NOT PYTORCH_DIR)
  execute_process(
    COMMAND "${Python_EXECUTABLE}" -c
            "import importlib.util as u; print(*u.find_spec('torch').submodule_search_locations)"
    OUTPUT_VARIABLE PYTORCH_DIR OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
endif()
if(NOT EXISTS "${PYTORCH_DIR}/version.py")
  message(FATAL_ERROR "PyTorch was not found. Install it first, and build with "
                      "`pip install --no-build-isolation`.")
endif()

# Wheels keep headers and libraries inside the package; conda and Debian keep them in the prefix.
get_filename_component(prefix "${PYTORCH_DIR}/../../../.." ABSOLUTE)
set(places HINTS "${PYTORCH_DIR}" "${prefix}" NO_CMAKE_PATH NO_CMAKE_ENVIRONMENT_PATH
           NO_CMAKE_FIND_ROOT_PATH)
find_path(PYTORCH_INCLUDE_DIR torch/csrc/distributed/c10d/Backend.hpp ${places}
          PATH_SUFFIXES include REQUIRED)
find_path(PYTORCH_PYBIND11_INCLUDE_DIR pybind11/pybind11.h ${places} PATH_SUFFIXES include REQUIRED)

add_library(pytorch INTERFACE)
target_include_directories(pytorch SYSTEM INTERFACE "${PYTORCH_INCLUDE_DIR}"
  "${PYTORCH_INCLUDE_DIR}/torch/csrc/api/include" "${PYTORCH_PYBIND11_INCLUDE_DIR}")
foreach(name c10 torch_cpu torch_python)
  find_library(PYTORCH_${name}_LIBRARY ${name} ${places} PATH_SUFFIXES lib REQUIRED)
  target_link_libraries(pytorch INTERFACE "${PYTORCH_${name}_LIBRARY}")
endforeach()

# Sets `result` to the first string in a text or binary file that matches, or to nothing.
function(first_match result path regex)
  file(STRINGS "${path}" line REGEX "${regex}" LIMIT_COUNT 1)
  set(${result} "${line}" PARENT_SCOPE)
endfunction()

function(define_if_found macro path regex)
  first_match(found "${path}" "${regex}")
  string(COMPARE NOTEQUAL "${found}" "" present)
  target_compile_definitions(pytorch INTERFACE ${macro}=${present})
endfunction()

set(c10d "${PYTORCH_INCLUDE_DIR}/torch/csrc/distributed/c10d")
define_if_found(PYTORCH_MPI_HAS_STORE_QUEUES "${c10d}/Store.hpp" "queuePush")
define_if_found(PYTORCH_MPI_HAS_STORE_LIST_KEYS "${c10d}/Store.hpp" "listKeys")
define_if_found(PYTORCH_MPI_HAS_STORE_WITHOUT_LIBUV "${c10d}/TCPStore.hpp" "whether to use .* libUV")
define_if_found(_GLIBCXX_USE_CXX11_ABI "${PYTORCH_c10_LIBRARY}" "^_ZN3c10.*__cxx11")
target_compile_definitions(pytorch INTERFACE USE_DISTRIBUTED)

first_match(needs_cxx20 "${PYTORCH_DIR}/utils/cpp_extension.py" "-std=c\\+\\+20")
if(needs_cxx20)
  target_compile_features(pytorch INTERFACE cxx_std_20)
else()
  target_compile_features(pytorch INTERFACE cxx_std_17)
endif()

# pybind11 shares types only between modules with the same id. In pybind11 2, that id names the
# compiler's version, which PyTorch expects extensions to overwrite with its own.
first_match(internals "${PYTORCH_torch_python_LIBRARY}" "^__pybind11_internals_v[a-z0-9_]*[0-9]__$")
if(internals)
  target_compile_definitions(pytorch INTERFACE "PYTORCH_MPI_TORCH_INTERNALS_ID=\"${internals}\"")
endif()
if(internals MATCHES "_v[0-9]+(_[a-z]+)(_lib[a-z]+)(_cxxabi[0-9]+)__")
  target_compile_definitions(pytorch INTERFACE "PYBIND11_COMPILER_TYPE=\"${CMAKE_MATCH_1}\""
    "PYBIND11_STDLIB=\"${CMAKE_MATCH_2}\"" "PYBIND11_BUILD_ABI=\"${CMAKE_MATCH_3}\"")
endif()

function(read_torch_version result variable)
  first_match(line "${PYTORCH_DIR}/version.py" "^${variable} *=")
  string(REGEX MATCH "['\"](.*)['\"]" quoted "${line}")
  set(${result} "${CMAKE_MATCH_1}" PARENT_SCOPE)
endfunction()
read_torch_version(PYTORCH_VERSION __version__)
read_torch_version(PYTORCH_GIT_VERSION git_version)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS "${PYTORCH_DIR}/version.py")
message(STATUS "PyTorch ${PYTORCH_VERSION} in ${PYTORCH_DIR}")

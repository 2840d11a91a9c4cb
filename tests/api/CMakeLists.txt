pcoord_cases(api
  SOURCES ../process/helpers.c refusals.c status.c store.c checkpoint.c pool.c process.c bus.c
          channel.c)
add_dependencies(test_api unity_player)
target_compile_definitions(test_api PRIVATE
  EXPECTED_VERSION="${PROJECT_VERSION}" PLAYER="${CMAKE_RUNTIME_OUTPUT_DIRECTORY}/player")

pcoord_python_cases(api test_coverage.py)

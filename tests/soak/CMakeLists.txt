# The conductor injects faults into jobs whose ranks are soak_rank or soak_trainer.
# `make soak` runs the long form.
add_executable(soak_rank rank/main.cpp rank/lane.cpp rank/rounds.cpp rank/buses.cpp rank/pool.cpp
                         rank/channels.cpp rank/clients.cpp rank/cuts.cpp usage.cpp)
add_executable(soak_trainer trainer/main.cpp trainer/data.cpp trainer/state.cpp)
add_executable(soak conductor/main.cpp conductor/oracle.cpp conductor/stage.cpp conductor/relay.cpp
                    conductor/soak.cpp conductor/part_faults.cpp conductor/job_faults.cpp
                    conductor/command.cpp conductor/cluster.cpp conductor/elastic_faults.cpp
                    conductor/leftovers.cpp usage.cpp)
foreach(program soak soak_rank soak_trainer)
  target_include_directories(${program} PRIVATE .)
  target_link_libraries(${program} PRIVATE pcoord::pcoord Threads::Threads)
endforeach()
target_compile_definitions(soak PRIVATE
  PCOORD_COMMAND="$<TARGET_FILE:pcoord::cli>" SOAK_RANK="$<TARGET_FILE:soak_rank>"
  SOAK_TRAINER="$<TARGET_FILE:soak_trainer>")
add_dependencies(soak soak_rank soak_trainer)

pcoord_test(soak.short soak --faults 400 --seed 1)
set_tests_properties(soak.short PROPERTIES TIMEOUT 600)

pcoord_cases(cxx SOURCES checkpoint.cpp elastic.cpp messages.cpp store.cpp workers.cpp)
target_compile_options(test_cxx PRIVATE -O0)
pcoord_python_cases(cxx test_coverage.py)

pcoord_example(elastic.cpp)
pcoord_python_cases(cxx test_elastic_example.py)

pcoord_cases(loader SOURCES ../pool/puppet.c sampler.c descriptor.c ranges.c streams.c
             VARIANTS threads processes inline)

pcoord_example(loader.c)
pcoord_test(example.loader example_loader)

# bazel test //...                            everything
# bazel test //... --test_tag_filters=quick   what CI runs

KERNEL_HEADERS = ["csrc/abi.h"] + glob(["csrc/kernel/**/*.h"])

BINDINGS = [
    "csrc/runtime/handler.cc",
    "csrc/runtime/handler.h",
    "csrc/runtime/module.cc",
]

QUICK = [
    "tests/api_test.py",
    "tests/prebuilt_test.py",
]

cc_library(
    name = "kernel",
    hdrs = KERNEL_HEADERS,
)

cc_library(
    name = "runtime",
    srcs = glob(
        ["csrc/runtime/*.cc"],
        exclude = BINDINGS,
    ),
    hdrs = glob(
        ["csrc/runtime/*.h"],
        exclude = BINDINGS,
    ),
    copts = [
        "-fno-strict-aliasing",
        "-fvisibility=hidden",
    ],
    linkopts = [
        "-ldl",
        "-pthread",
    ],
    linkstatic = True,
    deps = [":kernel"],
)

cc_binary(
    name = "jaxkern/_runtime.so",
    srcs = BINDINGS,
    copts = ["-fvisibility=hidden"],
    linkshared = True,
    deps = [
        ":runtime",
        "@python_env//:pybind11",
        "@python_env//:xla_ffi",
    ],
)

py_library(
    name = "jaxkern_py",
    srcs = glob(["jaxkern/**/*.py"]),
    # Kernels are compiled at run time, against these headers.
    data = KERNEL_HEADERS + [":jaxkern/_runtime.so"],
    imports = ["."],
    visibility = ["//visibility:public"],
)

py_library(
    name = "test_support",
    testonly = True,
    srcs = glob([
        "tests/*.py",
        "tools/*.py",
    ]),
    data = glob([
        "README.md",
        "benchmarks/**",
        "docs/*",
        "examples/**",
    ]),
    imports = ["tests"],
    deps = [":jaxkern_py"],
)

[
    py_test(
        name = path.removeprefix("tests/").removesuffix(".py"),
        timeout = "long",
        srcs = [path],
        tags = ["quick"] if path in QUICK else [],
        deps = [":test_support"],
    )
    for path in glob(["tests/*_test.py"])
]

[
    cc_test(
        name = "cc_" + path.removeprefix("csrc/tests/").removesuffix(".cc"),
        srcs = [
            "csrc/tests/check.h",
            path,
        ],
        copts = ["-fwrapv"],
        # The maths test reads each function's error bound from its header.
        data = KERNEL_HEADERS,
        tags = [] if "math" in path else ["quick"],
        deps = [":runtime"],
    )
    for path in glob(["csrc/tests/*_test.cc"])
]

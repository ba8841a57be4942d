#pragma once

namespace roost::test {

int run_suites(int argc, char** argv);

}  // namespace roost::test

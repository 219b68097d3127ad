cmake_minimum_required(VERSION 3.18)
project(classify LANGUAGES CXX)

find_package(intel_ext_pt_cpu REQUIRED)

add_executable(classify classify.cpp)
target_link_libraries(classify PRIVATE intel_ext::aoti)  # intel_ext::pt_cpu for TorchScript alone

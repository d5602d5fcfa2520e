# Builds libpredictor_jni.so, which joins Predictor.java to a bundle that was compiled with --name predictor.
cmake_minimum_required(VERSION 3.22)
project(predictor_jni C)

set(PREDICTOR_BUNDLE "" CACHE PATH "The bundle's folder")
if(NOT EXISTS "${PREDICTOR_BUNDLE}/libpredictor.so")
  message(FATAL_ERROR "Set PREDICTOR_BUNDLE to a folder that `tensorkiln compile --name predictor` wrote")
endif()
add_library(predictor SHARED IMPORTED)
set_target_properties(predictor PROPERTIES
  IMPORTED_LOCATION "${PREDICTOR_BUNDLE}/libpredictor.so"
  INTERFACE_INCLUDE_DIRECTORIES "${PREDICTOR_BUNDLE}")

add_library(predictor_jni SHARED predictor_jni.c)
target_link_libraries(predictor_jni PRIVATE predictor)
if(ANDROID)
  target_link_options(predictor_jni PRIVATE -Wl,-z,max-page-size=16384)
else()
  target_include_directories(predictor_jni PRIVATE "$ENV{JAVA_HOME}/include" "$ENV{JAVA_HOME}/include/linux")
endif()

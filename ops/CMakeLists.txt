cmake_minimum_required(VERSION 3.20)
project(weightsvc_ops LANGUAGES NONE)

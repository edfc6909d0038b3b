"""The back end that hands whole subgraphs to OpenVINO's runtime."""

//! What can be checked without a cluster: the pure core, the parsers and the rendered chart.

#![cfg(test)]

mod chart;

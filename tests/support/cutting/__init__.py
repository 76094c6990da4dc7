"""Models and jobs for the tests of Hybrid."""

"""Starts a bare server. Launchers run this; people use `paceline serve`."""

from paceline.cluster import Cluster
from paceline.server.service import serve
from paceline.settings import Settings

if __name__ == "__main__":
    serve(Cluster.detect(), Settings.read())

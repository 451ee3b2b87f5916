"""Speed and quality measurements on real data. They are not part of CI."""

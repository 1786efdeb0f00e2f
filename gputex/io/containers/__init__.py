"""Files that contain many images: archives, Parquet tables and array stores."""

"""What to draw. Everything random is decided here, so that back ends only draw."""
